"""No output lands on other data, and none is left half written."""

import errno
import gzip
import os
import resource
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from textwrap import dedent

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlgo import MlgoError, Predictor
from mlgo.cli.app import app
from mlgo.opencl.device import keep_binary, kept_binary
from mlgo.opencl.discovery import all_devices, describe
from mlgo.options import CollectOptions
from mlgo.workflows.python_api import Tuning
from mlgo.workflows.tune import tune
from tests.cli.test_train import write_table

DATA = Path(__file__).parent / "data"
RESULTS = DATA / "gemm_tuner" / "results"
TUNE = "tune --replay t.csv --ip g710 --level exhaustive"

# A command, the output under test, and the kind of file that may be there. With no name, the test picks one.
WRITERS = [
    ("export {} --ip g710", None, "mlgo"),
    ("export x.mlgo --ip g710", "x.mlgo.json", "card"),
    ("train t.csv --model {}", None, "model"),
    ("shapes resnet50 -o {}", None, "shapes"),
    ("report -o {}", None, "report"),
    ("dump -o {}", None, "timings"),
    ("agent --acl nowhere -o {}", None, "agent"),
    ("import t.csv --store {}", None, "store"),
    ("collect --replay t.csv --store {}", None, "store"),
    (f"gemm-tuner -b {RESULTS} -o .", "gemm_type_selection.json", "votes"),
    (f"gemm-tuner -b {RESULTS} -o . --format csv", "Reshaped", "votes"),
    (TUNE + " -o {}", None, "mlgo"),
    (TUNE + " --store {}", None, "store"),
    (TUNE, "heuristics.mlgo.json", "card"),
    (TUNE, "model.json", "model"),
    (TUNE, "report.html", "report"),
    (TUNE + " -o a.mlgo", "a.mlgo.model.json", "model"),
    (TUNE + " -o a.mlgo", "a.mlgo.report.html", "report"),
    ("save {}", None, "store"),
    ("write_profile {}", None, "profile"),
]


def run(line):
    """A command, or a method of `Predictor`."""
    name, *arguments = line.split()
    if not hasattr(Predictor, name):
        return app([name, *arguments], standalone_mode=False)
    with Predictor(tuning_level="none", profiling=True) as predictor:
        return getattr(predictor, name)(*arguments)


def contents(folder="."):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder after a `tune`, and (kind, path) for a file of each kind that we write or read."""
    folder = tmp_path_factory.mktemp("made")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_table(Path("t.csv"), [1, 2, 100, 200])
        run(TUNE)
        run("dump -o dumped.csv")
        run("shapes bert-base -o shapes.csv")
    ours, log = contents(folder), (DATA / "armnn" / "no_details.txt").read_bytes()
    expected = DATA / "gemm_tuner" / "expected"
    samples = [
        ("store", ours["timings.db"]),
        ("store", gzip.decompress((DATA / "released" / "1" / "tuning.db.gz").read_bytes())),
        ("timings", ours["dumped.csv"]),
        ("spreadsheet", "\ufeffM, N and K on a board\n\nCandidate;M;N;K;Time (µs)\nx;1;2;3;4,5\n".encode()),
        ("shapes", ours["shapes.csv"]),
        ("shapes", b"\xef\xbb\xbfm,n,k\r\n64,64,64\r\n"),
        ("numbers", b"# ACL's own\n64,64,64,1\n"),
        ("shapes with notes", b"m,n,k,remark\n64,64,64,slow on the board\n"),
        ("model", ours["model.json"]),
        ("model", (DATA / "released" / "1" / "model.json").read_bytes()),
        ("card", ours["heuristics.mlgo.json"]),
        ("mlgo", ours["heuristics.mlgo"]),
        ("mlgo", (DATA / "dotmlgo" / "rejected" / "bom.mlgo").read_bytes()),
        ("report", ours["report.html"]),
        ("work groups", (DATA / "acl_tuner" / "acl_tuner.csv").read_bytes()),
        ("onnx", (DATA / "networks" / "fused_norm.onnx").read_bytes()),
        ("tflite", b"\x1c\0\0\0TFL3" + bytes(64)),
        ("profile", (DATA / "armnn" / "details.json").read_bytes()),
        ("log", b"1,2,3\n" + b"Info: starting\n" * 10_000 + log),
        ("benchmark", min(RESULTS.rglob("*_benchmark")).read_bytes()),
        ("votes", min(expected.rglob("gemm_type_selection.json")).read_bytes()),
        ("program", Path(sys.executable).read_bytes()[:10_000]),
        ("bench file", b"def measure(problem, candidate):\n    m, n, k, b = problem.shape\n"),
        ("C", b"int m, n, k;\n"),
        ("Makefile", b"all:\n\tcc main.c\n"),
        ("script", b'HEADER = {"format": "mlgo-model"}, {"format": "mlgo-card"}\n'),
        ("Keras model", b'{"class_name": "Sequential", "config": {"layers": []}}'),
        ("page", b"<!doctype html>\n<title>Our report</title>\n"),
        ("part of a page", b"<header>Our report</header>\n"),
        ("another table", b"layer,rows,columns\nfirst,64,32\n"),
        ("weights", np.ones(100, np.float32).tobytes()),
    ]
    kept = tmp_path_factory.mktemp("samples")
    for number, (_, content) in enumerate(samples):
        (kept / str(number)).write_bytes(content)
    return folder, [(kind, kept / str(number)) for number, (kind, _) in enumerate(samples)]


@pytest.fixture
def files(made, tmp_path, tmp_path_factory, monkeypatch):
    """Works in a copy of that folder."""
    shutil.copytree(made[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    return made[1]


@pytest.mark.parametrize(("line", "fixed_name", "own_kind"), WRITERS)
@settings(max_examples=3)
@given(
    name=st.sampled_from(["out", "out.mlgo", "out.csv", "out.csv.gz", "out.json", "out.db", "out.html"]),
    zipped=st.booleans(),
    place=st.sampled_from([shutil.copy, os.symlink, os.link]),
)
def test_every_writer_leaves_every_other_kind_of_file(files, line, fixed_name, own_kind, name, zipped, place):
    output = Path(fixed_name or name)
    for content in (path.read_bytes() for kind, path in files if kind != own_kind):
        Path("precious").write_bytes(gzip.compress(content, 1) if zipped else content)
        output.unlink(missing_ok=True)
        place("precious", output)
        before = contents()
        with pytest.raises(MlgoError, match=rf"^(cannot write )?{output}[: ]"):
            run(line.format(output))
        assert contents() == before
    output.unlink()


@pytest.mark.parametrize(("line", "fixed_name", "own_kind"), WRITERS)
def test_a_read_only_file_is_refused_before_any_work(files, line, fixed_name, own_kind):
    output = Path(fixed_name or "out")
    shutil.copy(dict(files).get(own_kind, sys.executable), output)
    output.chmod(0o444)
    before = contents()
    with pytest.raises(MlgoError, match=f"{output}: it is read-only"):
        run(line.format(output))
    assert contents() == before


@pytest.mark.parametrize(
    ("line", "fixed_name", "own_kind"), [w for w in WRITERS if not w[0].startswith(("tune", "agent"))]
)
def test_its_own_kind_and_an_empty_file_are_written_to_through_a_link(files, line, fixed_name, own_kind):
    output = Path(fixed_name or "out.gz")
    output.symlink_to("target")
    edit = b"" if own_kind == "store" else b"\n"  # so that it differs from what would be written
    own = [path.read_bytes() + edit for kind, path in files if kind == own_kind]
    for content in b"", *own[line.startswith("save") :]:  # it refuses the first store, which was collected
        Path("target").write_bytes(content)
        Path("target").chmod(0o640)
        run(line.format(output))
        assert Path("target").read_bytes() != content
        assert Path("target").stat().st_mode & 0o777 == 0o640
    run(line.format(output))
    assert output.is_symlink()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (TUNE + " -o new --store link", "must be different files"),
        (TUNE + " -o new --store new.json", "must be different files"),
        ("shapes shapes.csv -o ./shapes.csv", "overwrite an input"),
        (f"gemm-tuner -b {RESULTS} -o t.csv", "into a folder"),
        ("dump -o /dev/null", "not a regular file"),
    ],
)
def test_outputs_that_clash_are_refused(files, line, message):
    Path("link").symlink_to("new")
    with pytest.raises(MlgoError, match=message):
        run(line)
    Path("link").unlink()
    assert "new" not in contents()


def test_with_room_for_the_file_but_not_its_card_neither_is_written(files):
    before = contents()
    room = len(before["heuristics.mlgo"])
    assert room < len(before["heuristics.mlgo.json"])
    done = subprocess.run(
        [sys.executable, "-B", "-m", "mlgo", "export", "--ip", "g610"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
        text=True,
    )
    assert "error: cannot write heuristics.mlgo.json" in done.stderr
    assert contents() == before


@pytest.mark.parametrize("name", ["heuristics.mlgo", "new.mlgo"])
@pytest.mark.parametrize("failing", [".mlgo", ".json"])
def test_if_either_rename_fails_neither_file_changes(files, monkeypatch, name, failing):
    def rename(source, target, rename=os.replace):
        if target.endswith(failing):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        rename(source, target)

    before = contents()
    monkeypatch.setattr(os, "replace", rename)
    with pytest.raises(MlgoError, match=f"{failing}: Input/output error"):
        run(f"export {name} --ip g610")
    assert contents() == before


def test_export_replaces_an_edited_file_only_by_name(files):
    file = Path("heuristics.mlgo")
    file.write_text(file.read_text().replace("\n", "\n\n", 1))
    before = contents()
    with pytest.raises(MlgoError, match=f"{file}: it may have been edited.*{file} replaces it"):
        run("export")
    assert contents() == before
    run(f"export {file}")
    assert contents()[file.name] != before[file.name]


@pytest.mark.parametrize("name", ["fast.py", "my-pick.py", "pick.v2.py", "lambda.py"])
def test_the_lines_that_call_exported_python_run_as_they_stand(files, capsys, name):
    run(f"export {name}")
    lines = dedent(capsys.readouterr().out.partition("To call it:\n")[2])
    subprocess.run([sys.executable, "-c", f"m = n = k = 64\n{lines}\nassert candidate"], check=True)


def test_a_mlgo_file_with_no_card_is_replaced_only_by_name(files):
    Path("heuristics.mlgo.json").unlink()
    with pytest.raises(MlgoError, match="made by another program"):
        run("export")
    run("export heuristics.mlgo")


@pytest.mark.skipif(os.geteuid(), reason="only root may give a file away")
def test_a_file_keeps_its_owner(files):
    os.chown("model.json", 1234, 5678)
    run("train t.csv")
    assert (os.stat("model.json").st_uid, os.stat("model.json").st_gid) == (1234, 5678)


RESULT = "pick.py", "model.json", "report.html"
SIGNALLED = """
import os, signal, sys, threading, time
import mlgo
from mlgo.cli.app import main

def before_the_second_rename(event, arguments):
    if event == "os.rename" and arguments[1].endswith("model.json"):
        os.kill(os.getpid(), {number})

signal.signal({number}, signal.default_int_handler if {number} == signal.SIGINT else signal.SIG_DFL)
threading.Thread(target=time.sleep, args=[999], daemon=True).start()  # which takes a signal that is masked
sys.addaudithook(before_the_second_rename)
{call}
"""


@pytest.fixture
def retuning(files):
    """A command that changes each file of `RESULT`, and the files as they are before it."""
    run("export pick.py")
    Path("heuristics.mlgo").unlink()  # or it would keep model.json for itself
    write_table(Path("other.csv"), [1, 2, 100, 200], labels=("a", "b"))
    return "tune --replay other.csv --level exhaustive -o pick.py --fresh", contents()


@pytest.mark.parametrize(
    ("number", "call", "status"),
    [
        (signal.SIGINT, "main()", 130),
        (signal.SIGHUP, "main()", -signal.SIGHUP),
        (signal.SIGTERM, "mlgo.tune(replay='other.csv', output='pick.py', fresh=True)", -signal.SIGTERM),
    ],
)
def test_a_signal_between_two_files_waits_for_the_whole_result(retuning, number, call, status):
    line, before = retuning
    done = subprocess.run([sys.executable, "-c", SIGNALLED.format(number=number, call=call), *line.split()])
    after = contents()
    assert (done.returncode, after.keys()) == (status, before.keys())
    assert [after[name] != before[name] for name in RESULT] == [True] * 3


@pytest.mark.parametrize("step", ["fsync", "replace"])
def test_with_no_room_for_the_report_the_old_result_stays(retuning, monkeypatch, step):
    call = getattr(os, step)

    def fill_up(file, *target):
        if "report.html" in (file if target else os.readlink(f"/proc/self/fd/{file}")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        call(file, *target)

    line, before = retuning
    monkeypatch.setattr(os, step, fill_up)
    with pytest.raises(MlgoError, match=r"report\.html: No space left"):
        run(line)
    assert contents() | {"timings.db": b""} == before | {"timings.db": b""}


def test_a_file_for_acl_is_not_written_without_its_work_groups(files):
    tuned = tune(options := CollectOptions(replay=Path("t.csv"), ip="g610"), Path("new.mlgo"))
    Path("new.mlgo").unlink()
    Path("acl_tuner.csv").write_text("my notes\n")
    tuning = Tuning(options, [replace(tuned.results[0], work_groups={"a": "8;1;1"})], tuned.entries)
    before = contents()
    with pytest.raises(MlgoError, match=r"acl_tuner\.csv"):
        tuning.export("new.mlgo")
    assert contents() == before


def test_the_agent_replaces_an_agent_and_keeps_its_mode(files, acl, monkeypatch):
    # Compiling is slow, so this stand-in makes a program that holds only the agent's text.
    Path("cc").write_text(
        "for out; do :; done\n"
        'case $* in *main.cpp*) { printf "\\177ELF"; cat "${out%.o}.cpp"; } >"$out";;\n'
        '*) cp "$1" "$out"; chmod 755 "$out";; esac\n'
    )
    monkeypatch.setenv("CXX", f"sh {Path('cc').absolute()}")
    Path("mlgo-agent").touch(0o600)
    for _ in range(2):
        run(f"agent --acl {acl}")
        assert Path("mlgo-agent").stat().st_mode & 0o777 == 0o700


def test_a_zeroed_binary_in_the_cache_is_replaced(tmp_path, monkeypatch):
    device = describe(all_devices()[0])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("PYOPENCL_NO_CACHE", raising=False)
    for binary in b"// NVIDIA's binaries are text", b"\x7fELF":
        keep_binary(device, "source", binary)
        (kept,) = (tmp_path / "mlgo" / "programs").iterdir()
        kept.write_bytes(bytes(100))
        keep_binary(device, "source", binary)
        assert kept_binary(device, "source") == binary
