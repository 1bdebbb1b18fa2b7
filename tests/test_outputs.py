"""No output lands on other data, and none is left half written."""

import errno
import gzip
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlgo import MlgoError, Predictor
from mlgo.cli.app import app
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
    ("agent --acl nowhere -o {}", None, "program"),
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
        ("timings", "\ufeffM, N and K on a board\n\nCandidate;M;N;K;Time (µs)\nx;1;2;3;4,5\n".encode()),
        ("shapes", ours["shapes.csv"]),
        ("shapes", b"# ACL's own\n64,64,64,1\n"),
        ("model", ours["model.json"]),
        ("card", ours["heuristics.mlgo.json"]),
        ("mlgo", ours["heuristics.mlgo"]),
        ("mlgo", (DATA / "dotmlgo" / "rejected" / "bom.mlgo").read_bytes()),
        ("report", ours["report.html"]),
        ("work groups", (DATA / "acl_tuner" / "acl_tuner.csv").read_bytes()),
        ("onnx", (DATA / "networks" / "fused_norm.onnx").read_bytes()),
        ("tflite", b"\x1c\0\0\0TFL3" + bytes(64)),
        ("profile", (DATA / "armnn" / "details.json").read_bytes()),
        ("profile", b"1,2,3\n" + b"Info: starting\n" * 10_000 + log),
        ("benchmark", min(RESULTS.rglob("*_benchmark")).read_bytes()),
        ("votes", min(expected.rglob("gemm_type_selection.json")).read_bytes()),
        ("program", Path(sys.executable).read_bytes()[:10_000]),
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
    shutil.copy(dict(files)[own_kind], output)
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
        run(line.format(output))
        assert Path("target").read_bytes() != content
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
    def replace(source, target, replace=os.replace):
        if target.endswith(failing):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        replace(source, target)

    before = contents()
    monkeypatch.setattr(os, "replace", replace)
    with pytest.raises(MlgoError, match=f"{failing}: Input/output error"):
        run(f"export {name} --ip g610")
    assert contents() == before
