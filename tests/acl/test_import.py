import json
import shutil
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlgo import FormatError, MlgoError, Problem
from mlgo.acl.files import parse_run
from mlgo.store.records import Fault
from mlgo.store.store import Store
from mlgo.workflows.data import import_paths

RESHAPED = "results/reshaped/reshaped_196_64_64_4_4_4_4_2_2_1_1_1_0_f32.gemmtuner_benchmark"
IMAGE = (
    "results/reshaped_rhs_only_image/reshaped_rhs_only_128_192_256_1_4_4_4_2_1_1_1_f32.gemmtuner_benchmark"
)


@pytest.fixture
def text(recordings):
    return (recordings / RESHAPED).read_text()


def stored(path):
    with Store(path) as store:
        return {(c.problem, c.candidate): c.result for setup in store.setups() for c in store.cells(setup)}


def test_every_recorded_file_becomes_the_cell_that_its_name_spells(recordings, tmp_path):
    folders = [recordings / "results", recordings / "lowp"]
    assert import_paths(folders, tmp_path / "t.db").added == 46
    cells = stored(tmp_path / "t.db")
    for file in (file for folder in folders for file in folder.glob("*/*")):
        *words, dtype = file.stem.split("_")
        m, n, k, b, *leaf = (int(word) for word in words if word.isdigit())
        strategy = "reshaped-only-rhs" if "only" in words else words[0]
        label = f"{strategy}[{' '.join(map(str, leaf + [0] * (dtype == 'qasymm8')))}]"
        (test,) = json.loads(file.read_text())["tests"].values()
        totals = map(sum, zip(*(kernel["raw"] for kernel in test["measurements"].values()), strict=True))
        time_us = cells[Problem(m, n, k, b=b, dtype=dtype), label].time_us
        assert time_us == pytest.approx(1000 * statistics.median(totals))


def test_19_11_files_give_the_same_cells(recordings, tmp_path):
    import_paths([recordings / "results"], tmp_path / "new.db")
    assert import_paths([recordings / "converted_19_11"], tmp_path / "old.db").added == 9
    assert stored(tmp_path / "old.db").items() <= stored(tmp_path / "new.db").items()


def test_a_run_without_times_is_a_failure(recordings, tmp_path):
    import_paths([recordings / "invalid"], tmp_path / "t.db")
    faults = {label: result.fault for (_, label), result in stored(tmp_path / "t.db").items()}
    assert faults == {
        "reshaped-only-rhs[9 4 4 1 1 1 0]": Fault.INVALID,
        "reshaped-only-rhs[4 4 16 2 1 0 0]": Fault.BUILD,
    }


def test_damaged_files_are_named_and_a_second_import_adds_nothing(recordings, text, tmp_path, mlgo_cli):
    shutil.copytree(recordings / "default_extension", tmp_path / "in")
    (tmp_path / "in" / "good.gemm_benchmark").write_text(text)
    damaged = {
        "cut": text[:600],
        "empty": "",
        "list": "[]",
        "deep": "[" * 100_000,
        "header": text.replace("196,64,64,4", "M,N,K,B"),
        "zero": text.replace("=196,", "=0,"),
        "clock": text.replace("OpenCLTimer", "Wall clock"),
    }
    for name, content in damaged.items():
        (tmp_path / "in" / f"{name}.gemmtuner_benchmark").write_text(content)
    done = mlgo_cli("import", "in", "--ip", "g76")
    assert "Added 2 new cells" in done.stdout
    assert all(f"skipped in/{name}.gemmtuner_benchmark: " in done.stderr for name in damaged)
    assert "Added 0 new cells" in mlgo_cli("import", "in", "--ip", "g76").stdout
    assert "Added 2 new cells" in mlgo_cli("import", "in", "--ip", "g78").stdout  # another GPU's


def test_repeats_pool_their_samples(text, tmp_path):
    (tmp_path / "1.gemm_benchmark").write_text(text)
    (tmp_path / "2.gemm_benchmark").write_text(text.replace("1.8111", "9.0"))
    (tmp_path / "3.gemm_benchmark").write_text(text.replace("1.8111", "0"))
    import_paths([tmp_path], tmp_path / "t.db")
    (timing,) = stored(tmp_path / "t.db").values()
    assert (len(timing.samples_us), timing.time_us) == (8, pytest.approx(1900.4))


def test_tables_and_stores(tmp_path):
    table, first, second = tmp_path / "t.csv", tmp_path / "1.db", tmp_path / "2.db"
    table.write_text("m,n,k,b,candidate,time_us\n8,8,8,1,a,1.5\n8,8,8,1,b,2\n")
    assert [import_paths([table], first, ip="g76").added for _ in range(2)] == [2, 0]
    assert [import_paths([first], into).added for into in (second, second, first)] == [2, 0, 0]
    assert stored(second)[Problem(8, 8, 8), "a"].time_us == 1.5


def test_one_unusable_path_imports_nothing(recordings, tmp_path):
    with pytest.raises(MlgoError, match=r"holds no \.gemmtuner_benchmark"):
        import_paths([recordings / "lowp", tmp_path], tmp_path / "t.db")
    assert not (tmp_path / "t.db").exists()


def test_spellings_of_one_run(text):
    run = parse_run(text)
    assert parse_run(json.dumps(json.loads(text), indent=2)) == run
    assert parse_run(text.replace("'os': 'linux'", "'flags': \"-DX='\\d'\"")) == run  # ACL escapes nothing
    assert parse_run(text.replace("./gemm_tuner/", '/my "board"/')) == run
    assert parse_run(text.replace("1,0,--type=f32", "1,0,7,--type=F32")) == run  # a surplus is skipped
    assert parse_run(text.replace('"ms"', '"us"')).result.time_us == pytest.approx(1.88635, abs=1e-4)


def test_an_omitted_image_flag_is_read_from_the_kernel(recordings):
    text = (recordings / IMAGE).read_text()
    assert parse_run(text.replace("1,1,1,--type", "1,1,--type")) == parse_run(text)


def test_only_the_last_launch_of_kernels_that_run_on_every_call_counts(text):
    document = json.loads(text)
    (test,) = document["tests"].values()
    launches = [("gemm_reshape_rhs_matrix_t", 0, 5), ("gemm_mm_reshaped", 9, 7), ("gemm_mm_reshaped", 10, 2)]
    test["measurements"] = {
        f"OpenCLTimer/{kernel} GWS[1,1,1] #{number}": {"raw": [ms], "unit": "ms"}
        for kernel, number, ms in reversed(launches)
    }
    timing = parse_run(json.dumps(document)).result
    assert (timing.time_us, timing.pack_us) == (2000, 5000)


@given(
    data=st.data(), junk=st.sampled_from(["", '"', "null", "[]", "{}", "-1", "1e999", "NaN", ",", "9" * 400])
)
def test_any_damage_gives_a_run_or_a_format_error(recordings, data, junk):
    text = (recordings / RESHAPED).read_text()
    start = data.draw(st.integers(0, len(text)))
    try:
        result = parse_run(text[:start] + junk + text[start + data.draw(st.integers(0, 40)) :]).result
    except FormatError:
        return
    assert hasattr(result, "fault") or 0 < result.time_us < float("inf")
