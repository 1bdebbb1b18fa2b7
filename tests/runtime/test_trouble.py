"""Trouble with a predictor's files: a warning and an answer, or an error if it is strict."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from mlgo import MlgoError, MlgoWarning, Predictor, Problem
from tests.runtime.searches import CUBE, remembered

DEFAULT = Path("cache/mlgo/tuning.db")
OFF, BRIEF = {"tuning_level": "none"}, {"budget": 0.001}


def unwritable_cache():
    Path("cache").write_text("a file, which stops root too")
    return BRIEF


def read_only_default_file():
    remembered(DEFAULT, Problem(1, 1, 1)).chmod(0o444)
    return BRIEF


def damaged_default_file():
    remembered(DEFAULT).write_bytes(b"damaged" * 1000)
    return BRIEF


def damaged_named_file():
    Path("t.db").write_bytes(remembered("t.db").read_bytes()[:5000])
    return OFF | {"tuning_file": "t.db"}


def other_data_as_tuning_file():
    Path("t.csv").write_text("m,n,k,candidate,time_us\n1,1,1,a,1\n")
    return OFF | {"tuning_file": "t.csv"}


def tuning_file_in_no_folder():
    return BRIEF | {"tuning_file": "absent/t.db"}


def miss_file_in_no_folder():
    return OFF | {"miss_file": "absent/misses.csv"}


def other_data_as_miss_file():
    Path("misses.csv").write_text("m,n,k,candidate,time_us\n1,1,1,a,1\n")
    return OFF | {"miss_file": "misses.csv"}


def damaged_row(column):
    def damage():
        with closing(sqlite3.connect(remembered(DEFAULT))) as sql, sql:
            sql.execute(f"UPDATE searches SET {column} = 'nonsense'")
        return OFF

    damage.__name__ = f"damaged_{column}"
    return damage


@pytest.mark.parametrize(
    "trouble",
    [
        unwritable_cache,
        read_only_default_file,
        damaged_default_file,
        damaged_named_file,
        other_data_as_tuning_file,
        tuning_file_in_no_folder,
        miss_file_in_no_folder,
        other_data_as_miss_file,
        *map(damaged_row, ("candidate", "launch", "time_us", "level")),
    ],
)
def test_it_warns_once_answers_and_changes_no_file(trouble):
    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.suffix in (".db", ".csv")}

    options, before = trouble(), files()
    with pytest.warns(MlgoWarning) as warned, Predictor(**options) as predictor:
        sources = [predictor.predict(problem).source for problem in (CUBE, Problem(65, 64, 64))]
    assert (sources, len(warned)) == (["tuned" if "budget" in options else "default"] * 2, 1)
    with pytest.raises(MlgoError), Predictor(strict=True, **options) as predictor:
        predictor.predict(CUBE)
    assert files() == before


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux")
def test_a_disk_that_fills_up_under_the_miss_file():
    lenient, strict = (Predictor(miss_file="misses.csv", strict=strict, **OFF) for strict in (False, True))
    os.symlink("/dev/full", "misses.csv")
    with pytest.warns(MlgoWarning, match="misses.csv: No space"):
        assert lenient.predict(CUBE).source == "default"
    with pytest.raises(MlgoError, match="No space"):
        strict.predict(CUBE)


def test_a_store_that_takes_the_name_of_the_miss_file_is_left_whole():
    with Predictor(miss_file="both", **OFF) as predictor:
        before = remembered("both").read_bytes()
        with pytest.warns(MlgoWarning, match="not a miss file"):
            assert predictor.predict(CUBE).source == "default"
    assert Path("both").read_bytes() == before


@pytest.mark.parametrize("wrong", [(1, 2, 3), [1, 2, 3], None, "1,2,3"])
def test_what_is_not_a_problem_is_named(wrong):
    with Predictor(**OFF) as predictor:
        for call in (predictor.predict, lambda wrong: predictor.warm_up([wrong])):
            with pytest.raises(TypeError, match=r"mlgo\.Problem\(m, n, k\)"):
                call(wrong)
