"""Tables as other tools write them. Those in tests/data/tables have made-up times."""

import json
import math
import re
from pathlib import Path

import pandas as pd
import pytest

from mlgo import FormatError, MlgoError, Problem
from mlgo.store.records import Fault
from mlgo.tables.timings import read_table, read_timings
from mlgo.trees.labels import listed
from tests.shapes.workloads import workload_of

TABLES = Path(__file__).parents[1] / "data/tables"
P = Problem(1, 2, 3)


@pytest.fixture
def saved(tmp_path):
    def save(text, name="t.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("name", "shape", "small", "large", "never"),
    [
        ("cutlass_profile.csv", "1024,512,f16", "gemm_f16_64x64_tn", "gemm_f16_128x256_tn", "256x128"),
        ("status_words.csv", "256,256,f32", "thin", "wide", "broken"),
        ("sweep_ms.csv", "512,512,f32", "'BLOCK_M': 16,", "'BLOCK_M': 128,", "0.0"),
    ],
)
def test_the_right_kernel_wins(mlgo_cli, saved, name, shape, small, large, never):
    mlgo_cli("train", TABLES / name)
    shapes = saved("m,n,k,dtype\n" + "".join(f"{m},{shape}\n" for m in (16, 32, 1024, 2048)))
    chosen = [
        x["candidate"]
        for x in json.loads(mlgo_cli("predict", "model.json", "--shapes", shapes, "--json").stdout)
    ]
    assert [small in label for label in chosen] == [True, True, False, False]
    assert [large in label for label in chosen] == [False, False, True, True]
    assert not any(never in label for label in chosen)


@pytest.mark.parametrize(
    ("name", "problems"),
    [
        ("cutlass_profile.csv", [f"{m},1024,512,1 f16" for m in (16, 32, 64, 128, 1024, 2048, 4096, 8192)]),
        ("perf_report.txt", ["16,4096,1024,1 f32", "64,1024,768,1 f32", "2048,512,256,1 f32"]),
        ("tunableop_wildcard.csv", ["8,320,640,1 f16"]),
    ],
)
def test_as_a_source_of_shapes(name, problems):
    workload = workload_of([str(TABLES / name)])
    assert list(map(str, workload.problems)) == problems
    assert [layer.name for layer in workload.left_out] == ["line 3"] * ("wildcard" in name)


def test_a_file_of_no_known_kind_gets_the_list_of_kinds(saved, mlgo_cli):
    for path in TABLES / "op_shapes.yaml", saved("Dear all,\nsee you.\n", "letter.txt"):
        with pytest.raises(MlgoError, match=r"is of no kind that mlgo reads. Give an ONNX .* a shape CSV"):
            workload_of([str(path)])
        assert "Give a timing table, " in mlgo_cli("train", path, fails=True).stderr
    with pytest.raises(FormatError, match="has no column k"):
        workload_of([str(saved("m,n\n1,2\n", "shapes.txt"))])


def test_cutlass_has_milliseconds_and_an_incorrect_kernel_is_wrong(saved):
    table, remarks = read_table([TABLES / "cutlass_profile.csv"])
    assert table.times[Problem(16, 1024, 512, dtype="f16")] == {
        "gemm_f16_64x64_tn": 4.64,
        "gemm_f16_128x256_tn": 16.16,
        "gemm_f16_256x128_tn": math.inf,
        "gemm_f16_256x256_tn": math.inf,
    }
    assert (table.wrong, remarks) == ({"gemm_f16_256x128_tn"}, [])

    header, first, *_ = (TABLES / "cutlass_profile.csv").read_text().splitlines()
    other_layout, split = first.replace("f16:row", "f16:column"), first.replace("1,0,1,1,", "1,0,4,2,")
    cells, _ = read_timings(saved("\n".join([header, first, other_layout, split])))
    assert [(x.problem.dtype, x.problem.b, listed(x.candidate)["split_k_slices"]) for x in cells] == [
        ("f16.row-f16.col-f32.col", 1, 1),
        ("f16.col-f16.col-f32.col", 1, 1),
        ("f16.row-f16.col-f32.col", 2, 4),
    ]


@pytest.mark.parametrize(
    ("headings", "cells"),
    [
        ("time_ms", "0.0028"),
        ("Time (s)", "2.8e-6"),
        ("latency [ns]", "2800"),
        ("ms", "0.0028"),
        ("NS,mean_ms", "4,0.0028"),
        ("runtimeMs", "0.0028"),
        ("Seconds", "0.0000028"),
        ("compile_time_s,min_ms,std_ms,median_ms", "9,0.001,0.5,0.0028"),
        ("times,s,time_ms,time_us", "5,6,7,2.8"),
    ],
)
def test_a_unit_in_the_heading(saved, headings, cells):
    assert read_table([saved(f"m,n,k,kernel,{headings}\n1,2,3,a,{cells}\n")])[0].times == {P: {"a": 2.8}}


def test_each_of_two_joined_tables_has_its_own_unit_and_a_time_needs_one(saved):
    text = "m,n,k,kernel,time_ms\n1,2,3,a,2\nm,n,k,kernel,us\n1,2,3,b,2\n"
    assert read_table([saved(text)])[0].times == {P: {"a": 2000, "b": 2}}
    for heading in "time", "times":
        with pytest.raises(FormatError, match="its heading must give, as in time_ms"):
            read_table([saved(f"m,n,k,kernel,{heading}\n1,2,3,a,2\n")])


def test_ordinary_words_for_success_and_failure(saved):
    outcomes = {
        "SUCCESS,": None,
        "Passed,True": None,
        "ok,False": Fault.WRONG,
        "incorrect,": Fault.WRONG,
        "error,False": Fault.WRONG,
        "FAILED,": Fault.RUN,
        "time out,": Fault.TIMEOUT,
        "not_supported,": Fault.INVALID,
    }
    rows = "".join(f"1,2,3,c{number},5,{cells}\n" for number, cells in enumerate(outcomes))
    cells, remarks = read_timings(saved(f"m,n,k,candidate,time_us,status,correct\n{rows}"))
    assert ([getattr(cell.result, "fault", None) for cell in cells], remarks) == (list(outcomes.values()), [])


def test_a_candidates_columns_are_found_among_results_and_repeats(saved):
    rows = (
        f"{run},{m},2,3,layer{m},{block}.0,{str(block > 16).upper()},nt,H100,"
        f"{m * block / 7},{m * block + run},{block}\n"
        for run in (1, 2)
        for m in (1, 5)
        for block in (16, 64)
    )
    header = "run,m,n,k,part,BLOCK,split,layout,gpu,score,GFLOPS,time_us\n"
    table, remarks = read_table([saved(header + "".join(rows))])
    assert [listed(label) for label in table.times[P]] == [
        {"BLOCK": 16, "split": False},
        {"BLOCK": 64, "split": True},
    ]
    assert "took BLOCK, split for the candidate" in " ".join(remarks)


def test_where_the_columns_are_not_plain_the_flag_names_them(saved):
    rows = "".join(f"{m},2,3,{block},{m * block},{block}\n" for m in (1, 5, 7) for block in (16, 64))
    path = saved(f"m,n,k,block,stalls,time_us\n{rows}")
    with pytest.raises(FormatError, match=r"stalls may be a parameter or a result.*--candidate"):
        read_table([path])
    assert read_table([path], candidate=["block"])[0].times[P] == {"16": 16, "64": 64}
    for candidate, message in (
        (["blocks"], "has no column blocks"),
        (["block", "m"], "must name other columns"),
    ):
        with pytest.raises(FormatError, match=message):
            read_table([path], candidate=candidate)


def test_a_warning_about_repeats_names_the_column_that_differs_between_files():
    paths = [TABLES / "two_runs_a.csv", TABLES / "two_runs_b.csv"]
    assert "along the ignored column split_k." in " ".join(read_table(paths)[1])
    table, remarks = read_table(paths, candidate=["kernel", "split_k"])
    assert table.times[Problem(64, 256, 8192)]["py:{'kernel': 't128', 'split_k': 4}"] == 16.64
    assert not re.search("repeats", " ".join(remarks))


@pytest.mark.parametrize("index", [True, False])
def test_a_table_as_pandas_prints_it(saved, index):
    frame = pd.DataFrame(
        {
            "M": [1.0, 1.0, 100.0],
            "N": 2,
            "K": 3,
            "kernel": list("aba"),
            "Time (ms)": [0.5, None, 2],
            "TFLOPS": 7,
        }
    )
    printed = frame.to_string(index=index)
    table, _ = read_table([saved(f"matmul:\n{printed}\nagain:\n{printed}\n", "t.txt")])
    assert table.times == {P: {"a": 500, "b": math.inf}, Problem(100, 2, 3): {"a": 2000}}
    with pytest.raises(FormatError, match="pandas has cut this table short"):
        read_table([saved(pd.concat([frame] * 9).to_string(index=index, max_rows=6), "t.txt")])


def test_a_stray_no_break_space_makes_no_second_candidate(saved):
    labels = "tile 4", "tile\xa04", '\xa0"tile 4"', "tile 4\u200b"
    table, _ = read_table([saved("m,n,k,candidate,time_us\n" + "".join(f"1,2,3,{x},5\n" for x in labels))])
    assert table.times == {P: {"tile 4": 5}}
