"""Scripts that follow the manual. What they expect changes only with a step in CHANGELOG.md."""

import json
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

DATA = Path(__file__).parents[1] / "data"
THIN, WIDE = "reshaped-only-rhs[1 4 4 8 1 1 0]", "reshaped[4 4 4 2 2 1 1 1 0]"
IMAGE = "reshaped-only-rhs[4 4 4 8 1 1 1]"
SIZES = 1, 2, 3, 4, 100, 200, 300, 400


@pytest.fixture
def run(mlgo_cli, tmp_path):
    """Runs a line as it would be typed, beside a table in which THIN wins below 30 rows and WIDE above."""
    times = {m: {THIN: 1 + (m > 30), WIDE: 1 + (m < 30), IMAGE: 3} for m in SIZES}
    rows = (f"{m},64,64,1,{label},{time}\n" for m, row in times.items() for label, time in row.items())
    (tmp_path / "table.csv").write_text("m,n,k,b,candidate,time_us\n" + "".join(rows))
    (tmp_path / "shapes.csv").write_text("m,n,k\n1,64,64\n400,64,64\n")
    (tmp_path / "data").symlink_to(DATA)

    def run(line, **options):
        printed = mlgo_cli(*shlex.split(line)[1:], **options).stdout
        return json.loads(printed) if "--json" in line else printed

    return run


def cells(dumped):
    return dumped.splitlines()[1:]


def test_version_and_help(run):
    assert run("mlgo --version").startswith("mlgo 0.")
    assert run("mlgo -h") == run("mlgo --help")


def test_devices(run):
    device, *_ = run("mlgo devices --json")
    assert device.keys() >= {"device", "name", "kind", "ip", "compute_units", "memory_mib", "driver"}


def test_shapes(run, tmp_path):
    (first, _) = run("mlgo shapes shapes.csv --dtype f16 --json -o short.csv")
    assert first.items() >= {"m": 1, "n": 64, "k": 64, "b": 1, "dtype": "f16", "count": 1}.items()
    assert "400,64,64,1,f16,1," in (tmp_path / "short.csv").read_text()
    run("mlgo shapes resnet50 --for acl --ip g710 --layout nchw --fast-math --dim batch=2 --output long.csv")
    assert "2,1000,2048,1,f32,1," in (tmp_path / "long.csv").read_text()


def test_from_a_replay_to_a_report(run, tmp_path):
    run("mlgo collect --replay table.csv --store t.db --max-measurements 5 --seed 3 --no-images --ip g710")
    assert len(cells(run("mlgo dump --store t.db"))) == 5
    run("mlgo collect --replay table.csv --store t.db --level exhaustive --retry-failed --dtype f32")
    run("mlgo dump --store t.db --setup 1 -o short.csv")
    run("mlgo dump --store t.db --output long.csv")
    assert len(cells((tmp_path / "short.csv").read_text())) == 24
    assert (tmp_path / "long.csv").read_text() == (tmp_path / "short.csv").read_text()

    trained = run(
        "mlgo train --store t.db --setup 1 --model m.json --for acl --no-images --max-leaves 9 --seed 2"
        " --json"
    )
    (entry,) = trained["entries"]
    assert trained["model"] == "m.json"
    assert entry.items() >= {"ip": "g710", "dtype": "f32", "reader": "acl", "leaves": 2, "pins": 0}.items()
    assert (entry["chosen"], entry["ranges"]["m"], entry["setup"]["device"]) == (2, [1, 400], "table.csv")
    assert entry["scores"].keys() >= {"unseen", "measured", "single", "default", "problems", "cells"}
    assert (entry["scores"]["measured"]["mean"], entry["left_out"]) == (1, {"would read an image": 1})

    run("mlgo report --store t.db --setup 1 --model m.json -o short.html")
    run("mlgo report --store t.db --model m.json --output long.html")
    assert (tmp_path / "short.html").read_text() == (tmp_path / "long.html").read_text()


def test_from_a_table_to_answers(run, tmp_path):
    run("mlgo train table.csv")
    run("mlgo export g610.mlgo --model model.json --ip g610")
    assert json.loads((tmp_path / "g610.mlgo.json").read_text())["entries"][0]["ip"] == "g610"
    (answer,) = run("mlgo predict g610.mlgo 300 64 64 1 --dtype f32 --ip g610 --json")
    assert answer.items() >= {"m": 300, "b": 1, "dtype": "f32", "candidate": WIDE, "source": "tree"}.items()
    answers = run("mlgo predict g610.mlgo --shapes shapes.csv --ip g610 --tune --json")
    assert [answer["candidate"] for answer in answers] == [THIN, WIDE]
    (entry,) = run("mlgo evaluate g610.mlgo table.csv --json")["entries"]
    assert (entry["ip"], entry["overall"]["mean"], entry["uncovered"]) == ("g610", 1, 0)
    checked = run("mlgo check g610.mlgo --json")
    assert (checked["loads"], checked["error"], checked["warnings"]) == (True, None, [])
    assert checked["findings"][0].keys() >= {"line", "effect", "ip", "dtype", "leaf", "reason"}


def test_tune_on_a_replay(run, tmp_path):
    run("mlgo tune --replay table.csv --ip g710 --level exhaustive")
    files = {"timings.db", "model.json", "heuristics.mlgo", "heuristics.mlgo.json", "report.html"}
    assert files <= {path.name for path in tmp_path.iterdir()}
    run(
        "mlgo tune shapes.csv --replay table.csv --ip g710 --store t.db --max-measurements 4 --seed 1"
        " --no-images --retry-failed --dtype f32 --output long.mlgo"
    )
    assert len(cells(run("mlgo dump --store t.db"))) == 4
    assert "share of best" in run("mlgo tune --replay table.csv --ip g710 --level exhaustive --verbose")
    for file in "heuristics.mlgo", "long.mlgo":
        assert run(f"mlgo predict {file} 400 64 64 --json")[0]["candidate"] == WIDE


def test_collect_and_tune_on_a_device(run):
    run("mlgo collect shapes.csv --device cpu --level rapid --max-measurements 2 --budget 5m")
    assert len(cells(run("mlgo dump"))) >= 2
    run("mlgo tune shapes.csv --device cpu --level rapid --max-measurements 1 --budget 5m -o short.mlgo")
    assert run("mlgo predict short.mlgo 1 64 64 --json")[0]["source"] == "tree"


def test_collect_and_tune_on_a_board(run, board, ssh, adb, tmp_path):
    (tmp_path / "acl").symlink_to(board.folder)
    run(
        f"mlgo collect bert-base --acl {tmp_path}/acl --ssh board --for acl --layout nchw --fast-math"
        " --dim seq=8 --max-measurements 2"
    )
    run(f"mlgo collect shapes.csv --acl {tmp_path}/acl --adb PHONE --max-measurements 2")
    assert any(",768," in cell for cell in cells(run("mlgo dump")))
    run(f"mlgo tune shapes.csv --acl {tmp_path}/acl --ssh board --max-measurements 2 --layout nchw")
    run(
        f"mlgo tune shapes.csv --acl {tmp_path}/acl --adb PHONE --max-measurements 2 --for acl --fast-math"
        " --dim seq=8"
    )
    assert run("mlgo predict heuristics.mlgo 1 64 64 --ip g610 --json")[0]["source"] == "tree"


def test_collect_and_tune_on_a_farm(run, dask):
    address, start_worker = dask
    start_worker("")
    run(f"mlgo collect --replay table.csv --scheduler {address} --max-measurements 6")
    assert len(cells(run("mlgo dump"))) == 6
    run(f"mlgo tune --replay table.csv --scheduler {address} --ip g710 --level exhaustive")
    assert run("mlgo predict heuristics.mlgo 400 64 64 --json")[0]["candidate"] == WIDE


def test_import(run):
    run("mlgo import table.csv --store t.db --ip g710")
    assert len(cells(run("mlgo dump --store t.db"))) == 24


def test_compare(run):
    compared = run("mlgo compare data/armnn/details.json data/armnn/details.json --json")
    assert compared.keys() >= {"clock", "layers", "total", "verdict"}
    assert (compared["total"]["speedup"], compared["total"]["outcome"]) == (1, "same")


def test_compare_two_files(run):
    run("mlgo train table.csv --model old.json --max-leaves 1")
    run("mlgo tune --replay table.csv --ip g610 --level exhaustive")
    (compared,) = run(
        "mlgo compare old.json heuristics.mlgo shapes.csv --ip g610 --for acl --dtype f32 --layout nchw"
        " --fast-math --dim a=1 --input unused.npz --json"
    )
    assert compared.items() >= {"ip": "g610", "network": "shapes.csv", "dtype": "f32", "shapes": 2}.items()
    (difference,) = compared["differences"]
    assert {difference["old"], difference["new"]} == {THIN, WIDE}
    assert difference.keys() >= {"m", "n", "k", "b", "count", "layers"}


def test_gemm_tuner(run, tmp_path):
    short = run("mlgo gemm-tuner -b data/gemm_tuner/results -o out -t 0.1 -D --format csv --method min")
    long = run(
        "mlgo gemm-tuner --benchmark_results data/gemm_tuner/results --output_dir out --tolerance 0.1 --debug"
        " --format csv --method min"
    )
    assert short == long
    assert (tmp_path / "out" / "Native").read_text().startswith("M,N,K,B,Strategy")


def test_verify_and_the_verdict_of_tune(run, mlgo_cli, board, ssh, adb, dask, tmp_path):
    (tuned,) = run("mlgo tune --replay table.csv --ip g610 --level exhaustive --fresh --json")
    address, start_worker = dask
    start_worker("")
    (replayed,) = run(
        f"mlgo verify heuristics.mlgo --replay table.csv --scheduler {address} --ip g610 --no-images --seed 1"
        " --store t.db --dtype f32 --json"
    )
    for verdict in tuned, replayed:
        assert verdict.items() >= {"dtype": "f32", "verdict": "faster", "gain": 1.5, "low": None}.items()
        assert (verdict["high"], verdict["gain_over_single"], verdict["reason"]) == (None, 1.5, None)
        last = {
            "m": 400,
            "n": 64,
            "k": 64,
            "b": 1,
            "count": 1,
            "candidate": WIDE,
            "baseline_us": 2,
            "file_us": 1,
        }
        assert verdict["problems"][-1].items() >= last.items()

    (tmp_path / "acl").symlink_to(board.folder)
    for line in (
        f"mlgo verify model.json shapes.csv --acl {tmp_path}/acl --ssh board --for acl --layout nchw"
        " --budget 5s --json",
        f"mlgo verify model.json shapes.csv --acl {tmp_path}/acl --adb PHONE --fast-math --dim a=1"
        " --budget 5s --json",
        "mlgo verify model.json shapes.csv --device cpu --ip g610 --budget 5s --json",
    ):
        done = mlgo_cli(*shlex.split(line)[1:], fails=None)
        (verdict,) = json.loads(done.stdout)
        assert done.returncode == (0 if verdict["gain"] and verdict["verdict"] != "slower" else 1)
        assert verdict["gain"] or "budget" in verdict["reason"]  # a busy machine may not fit three rounds
        assert [problem["candidate"] for problem in verdict["problems"]] == [THIN, WIDE]


def test_agent(run, acl, tmp_path):
    run(f"mlgo agent --acl {acl} -o first --output agent")
    assert (tmp_path / "agent").read_bytes().startswith(b"\x7fELF")


def test_compare_one_profile(run):
    found = run("mlgo compare data/armnn/details.json --json")
    assert found.keys() >= {
        "clock",
        "layers",
        "kernels",
        "total_us",
        "tunable_us",
        "tunable_share",
        "verdict",
    }


def test_a_bench_file_a_sample_and_code(run, tmp_path):
    (tmp_path / "kernels.py").write_text(
        "candidates = ['slow', {'block': 8}]\n"
        "def measure(problem, candidate): return 2.0 if candidate == 'slow' else 1.0"
    )
    model, sample = "data/networks/fused_norm.onnx", "sample.npz"
    np.savez(tmp_path / sample, x=np.zeros((1, 8, 32), np.float32))
    (problem,) = run(f"mlgo shapes {model} --input {sample} --dim seq=1..4 --json")
    assert (problem["m"], problem["n"], problem["k"]) == (8, 4, 32)
    run(f"mlgo collect {model} --input {sample} --bench kernels.py --verbose")
    assert len(cells(run("mlgo dump"))) == 2
    for (verdict,) in (
        run(f"mlgo tune {model} --input {sample} --bench kernels.py -o best.py --name best --json"),
        run(f"mlgo verify best.py.model.json {model} --input {sample} --bench kernels.py --verbose --json"),
    ):
        assert (verdict["verdict"], verdict["gain"]) == ("faster", 2)
    assert runpy.run_path(tmp_path / "best.py")["best"](8, 4, 32, b=1, dtype="f32", valid=None) == {
        "block": 8
    }
    run("mlgo export best.h --model best.py.model.json --name best")
    assert "best_labels[]" in (tmp_path / "best.h").read_text()


def test_a_table_with_keys_of_its_own(run, tmp_path):
    rows = (
        f"8,8,8,{threads},{c},{threads if c == 'serial' else 3}\n"
        for threads in (1, 8)
        for c in ("serial", "pool")
    )
    (tmp_path / "threads.csv").write_text("m,n,k,threads,candidate,time_us\n" + "".join(rows))
    run("mlgo train threads.csv --keys m,n,k,threads")
    assert [run(f"mlgo predict model.json 8 8 8 {t} --json")[0]["candidate"] for t in (1, 8)] == [
        "serial",
        "pool",
    ]
    run("mlgo import threads.csv --keys m,n,k,threads")
    assert run("mlgo dump").startswith("m,n,k,threads,dtype,candidate,time_us,status\n")


def test_a_triton_program(run, interpreter, tmp_path):
    (tmp_path / "kernels.py").symlink_to(DATA.parent / "triton_programs/kernels.py")
    command = shlex.quote(shlex.join([sys.executable, "-c", "import kernels; kernels.add(200)"]))
    run(f"mlgo collect --triton {command}")
    assert len(cells(run("mlgo dump"))) == 3
    (tuned,) = run(f"mlgo tune --triton {command} --json")
    (verified,) = run(f"mlgo verify picks.py --triton {command} --json")
    for verdict in tuned, verified:
        assert verdict.items() >= {"kernel": "kernels.add_kernel", "passes": True}.items()
        assert verdict["autotune"].items() >= {"gain": 1, "keys": 1, "configs": 3, "left_out": False}.items()


def test_a_candidate_in_several_columns(run, tmp_path):
    (tmp_path / "sweep.csv").symlink_to(DATA / "tables/sweep_ms.csv")
    run("mlgo import sweep.csv --candidate BLOCK_M,num_warps")
    assert "\"py:{'BLOCK_M': 16, 'num_warps': 2}\",2.8,ok" in run("mlgo dump")
    run("mlgo train sweep.csv --candidate BLOCK_M,num_warps")
    assert "100.0" in run("mlgo evaluate model.json sweep.csv --candidate BLOCK_M,num_warps")
