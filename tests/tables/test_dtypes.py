import sqlite3
from contextlib import closing, nullcontext

import pytest

from mlgo import FormatError, Problem
from mlgo.store.records import Cell, Timing
from mlgo.store.setup import Setup
from mlgo.store.store import Store
from mlgo.tables.timings import read_table
from tests.shapes.workloads import workload_of

WORDS = ["bf16", "f16-nt", "f16_nt", "4bit", "float8_e4m3fn", "w4.a16+relu", "x" * 40]
NOT_WORDS = ["", "16", "1.5", "-f16x", "+a", "=a", "a b", "a,b", "a*/", "n/a", "é", "a\nb", "x" * 41]


def taken_as(spelling):
    """The type that `--dtype` gives for a spelling."""
    (dtype,) = {problem.dtype for problem in workload_of(["bert-base"], dtypes=[spelling]).problems}
    return dtype


@pytest.mark.parametrize(
    ("dtype", "spellings"),
    [
        ("f32", "F32|np.float32|f32_r|CUDA_R_32F|float 32"),
        ("f16", "torch.float16|Half|c10::Half|at::kHalf|f16_r|FP-16"),
        ("qasymm8", "torch.int8|QASYMM8_SIGNED|i8_r"),
        ("bf16", "torch.bfloat16|bfloat16|BF16|bf16_r|tl.bfloat16"),
        ("f64", "double|jax.numpy.float64"),
        ("f16-nt", " F16-NT "),
        ("f16-r", "f16-r"),
        ("float8_e5m2", "torch.float8_e5m2"),
    ],
)
def test_the_spellings_of_a_type_give_one_word(dtype, spellings):
    assert {taken_as(spelling) for spelling in (dtype, *spellings.split("|"))} == {dtype}


@pytest.mark.parametrize("word", WORDS + NOT_WORDS)
def test_tables_and_stores_take_the_same_words(word, tmp_path):
    def outcome():
        return nullcontext() if word in WORDS else pytest.raises(FormatError, match="dtype")

    with outcome():
        assert taken_as(word) == word
    with Store(path := tmp_path / "timings.db", write=True) as store:
        store.add(store.register(Setup("table", "", "", "t", "")), [Cell(Problem(1, 2, 3), "a", Timing(1.0))])
    with closing(sqlite3.connect(path, isolation_level=None)) as sql:
        sql.execute("UPDATE problems SET dtype = ?", (word,))
    with outcome(), Store(path) as store:
        assert {problem.dtype for problem in store.table(1).times} == {word}


def test_a_timing_table_keeps_its_types_apart(tmp_path):
    (path := tmp_path / "t.csv").write_text("m,n,k,dtype,candidate,time_us\n1,2,3,BF16,a,4\n1,2,3,f16-nt,a,5")
    assert read_table([path])[0].times == {
        Problem(1, 2, 3, dtype="bf16"): {"a": 4},
        Problem(1, 2, 3, dtype="f16-nt"): {"a": 5},
    }


@pytest.mark.parametrize(("dtype", "remarked"), [("f61", True), ("FP16", False)])
def test_shapes_remarks_on_a_type_that_our_kernels_lack(mlgo_cli, dtype, remarked):
    done = mlgo_cli("shapes", "bert-base", "--dtype", dtype)
    assert ("run f32, f16, qasymm8, and not" in done.stderr) == remarked
