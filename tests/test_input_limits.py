"""Input past a limit is refused before it costs much. Memory shows that, since no test may assert on time."""

import gzip
import tracemalloc
from contextlib import contextmanager

import numpy as np
import pytest

import mlgo
from mlgo import FormatError, MlgoError
from mlgo.document import format_document
from mlgo.files import Kind
from mlgo.learn.selector import KernelSelector
from mlgo.learn.train import train
from mlgo.tables.reader import write_content
from mlgo.tables.shapes import read_shapes
from mlgo.tables.timings import read_table
from mlgo.trees.card import read_card
from mlgo.trees.model import read_model

HEADER = "m,n,k,candidate,time_us\n"


@contextmanager
def memory_below(limit):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


def table(rows):
    return HEADER + "".join(f"{m},1,1,{label},1\n" for m, label in rows)


@pytest.mark.parametrize("read", [read_shapes, lambda path: read_table([path])], ids=["shapes", "timings"])
@pytest.mark.parametrize(
    ("header", "line", "lines", "cause"),
    [
        (HEADER, "\n", 5_000_000, "5,000,001 lines, blank ones included"),
        (HEADER, "\r", 5_000_001, "5,000,001 lines, blank ones included"),
        (HEADER, "#" + ",a" * 1000 + "\n", 101, "line 101: .* 100,000 cells with no row"),
        (HEADER, HEADER, 20_001, "100,000 cells with no row"),
        (HEADER, "," * 100_000 + "\n", 501, "50,100,004 cells, empty ones included"),
        (HEADER.replace("\n", "," * 100_000 + "\n"), "1,1,1,a,1\n", 500, "cells, empty ones included"),
        ("", "a," * 50_000 + "\n", 7, "has no header"),
    ],
    ids=["blank", "returns", "comments", "headers", "wide rows", "wide header", "wide titles"],
)
def test_a_table_of_mostly_nothing_is_refused(tmp_path, read, header, line, lines, cause):
    ending = "" if header else table([(1, "a")])
    (path := tmp_path / "t.csv.gz").write_bytes(gzip.compress((header + line * lines + ending).encode(), 1))
    with pytest.raises(FormatError, match=rf"t\.csv\.gz.*{cause}"):
        read(path)


def test_a_header_and_a_blank_line_with_every_row_are_no_trouble(tmp_path):
    (path := tmp_path / "t.csv").write_text("".join(table([(m, "a")]) + "\n" for m in range(1, 25_001)))
    assert len(read_table([path])[0].times) == 25_000


@pytest.mark.parametrize("command", ["train", "import"])
def test_too_many_candidates_are_refused_at_the_first_too_many(mlgo_cli, tmp_path, command):
    (tmp_path / "t.csv").write_text(table((1, f"c{c}") for c in range(12_000)))
    stderr = " ".join(mlgo_cli(command, "t.csv", fails=True).stderr.split())
    assert "t.csv, line 10002: the timings pass the limit of 10,000 different candidates" in stderr
    assert [path.name for path in tmp_path.iterdir()] == ["t.csv"]


def test_the_limits_are_on_all_the_tables_together(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(
            "dtype," + HEADER + "".join(f"{name}{t},1,1,1,c,1\n" for t in range(150))
        )
    with pytest.raises(MlgoError, match=r"b, line 52: .* 200 different data types"):
        read_table([tmp_path / "a", tmp_path / "b"])


def test_a_sparse_table_is_too_large_to_train_on(tmp_path):
    (tmp_path / "t.csv").write_text(table((m, f"c{m}") for m in range(1, 4001)))
    with pytest.raises(MlgoError, match="4,000 problems by 4,000 candidates make 16,000,000 cells"):
        train(read_table([tmp_path / "t.csv"])[0])


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((4000, 4000), "16,000,000 cells"),
        ((1, 10_001), "10,000 different"),
        ((500_001, 1), "500,000 different"),
    ],
)
def test_the_estimator_refuses_before_it_copies_the_times(shape, cause):
    shapes, times = np.ones((shape[0], 3)), np.broadcast_to(np.float32(1), shape)
    with memory_below(60e6), pytest.raises(ValueError, match=cause):
        KernelSelector().fit(shapes, times)


def test_a_mlgo_file_is_not_read_past_its_first_error(tmp_path):
    size = (path := tmp_path / "x.mlgo").write_text("<header>" + "[1" * 1_000_000)
    with (
        memory_below(3 * size),
        pytest.raises(FormatError, match="line 1, column 9: expected 'gemm-version'"),
    ):
        mlgo.Heuristics.load(path)


@pytest.mark.parametrize(("read", "name"), [(read_model, "x.json"), (read_card, "x")])
def test_a_model_or_a_card_of_too_many_values_is_not_parsed(tmp_path, read, name):
    size = (tmp_path / "x.json").write_text('{"entries":[' + "[]," * 4_000_000 + "[]]}")
    with memory_below(2 * size), pytest.raises(FormatError, match=r"8,000,003 values.* is 8,000,000"):
        read(tmp_path / name)


def test_no_file_is_written_that_could_not_be_read(tmp_path):
    with pytest.raises(MlgoError, match="5,000,000 lines"):
        write_content(tmp_path / "t.csv", Kind.SHAPES, "m,n,k\n" + "1,1,1\n" * 5_000_000)
    with pytest.raises(MlgoError, match="8,000,000 values"):
        format_document("card", {"warnings": ["," * 8_000_000]})
