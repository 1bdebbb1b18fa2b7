"""The README and the four guides, word for word."""

import re
import shutil
from pathlib import Path

import pytest

from tests.manual.pages import blocks, follow, read, shell, wording
from tests.shapes import test_compare

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")

LAYER = "m,n,k\n196,256,1024\n"  # one of ResNet-50's
BRIEFLY = "layer.csv --level rapid --max-measurements 2"


def sample(page):
    (block,) = blocks(page, "text")
    return block.text


def assert_same_files(page, printed):
    """A sample's verdict depends on the device, but its list of files does not."""
    files = re.search(r"^Wrote .*?(?=^Next)", sample(page), re.DOTALL | re.MULTILINE)[0]
    assert set(wording(files)) <= set(wording(printed))


def test_the_readmes_matmul_runs_on_the_file_that_tune_wrote(clone):
    page = read("README.md")
    Path("layer.csv").write_text(LAYER)  # in place of scripts/run
    assert_same_files(page, shell(f"mlgo tune {BRIEFLY}"))
    example, _ = blocks(page, "python")
    Path("example.py").write_text(example.text + "print(c.shape, c.min(), c.max())")
    assert shell("python example.py") == "(196, 256) 1024.0 1024.0\n"


def test_the_readmes_steps_make_a_file_that_predicts(folder):
    section = read("README.md").partition("## One step at a time")[2]
    Path("layer.csv").write_text(LAYER)
    commands, example = blocks(section.replace("resnet50 --budget 30s", BRIEFLY))
    follow([commands, example._replace(name="example.py")])
    assert re.fullmatch(r"[a-z-]+\[[\d ]+\] tree\n", shell("python example.py"))


@needs_cc
def test_the_readmes_picker(clone):
    (command,) = (block.text for block in blocks(read("README.md"), "sh") if "--bench" in block.text)
    assert "the picker is faster" in shell(command)
    assert "int pick(" in Path("pick.h").read_text()


def test_a_fast_matmul(folder):
    assert_same_files(read("README.md"), follow(blocks(read("docs/matmul.md"))))


@needs_cc
def test_a_picker_for_your_own_kernels(folder):
    page = read("docs/own-kernels.md").partition("## Bench files")[0]
    printed = follow(blocks(page))
    assert set(wording(sample(page))) <= set(wording(printed))
    assert shell("python use.py") == f"{{'rows': {shell('./main').split()[0]}}}\n"
    assert "int choose(" in Path("choose.h").read_text()


def test_picks_for_a_triton_program(folder, interpreter):
    page = read("docs/triton.md")
    printed = follow(blocks(page))
    assert set(wording(sample(page))) <= set(wording(printed))
    assert "1 key left out of training" in printed


def test_a_file_for_acl(folder, acl, ssh, compile_with_acl):
    """The board is this machine, over ssh. A small network keeps it short, and the profiles are made up."""
    from tests.acl.test_agent_tune import NETWORK

    Path("net.onnx").write_bytes(NETWORK)
    Path("before.txt").write_text(test_compare.profile())
    Path("after.txt").write_text(test_compare.profile(conv=(test_compare.NEW, 40)))
    page = read("docs/mali.md").partition("## On a phone")[0]
    # On a shared CPU, a narrow win can be a narrow loss a minute later. The gate may fail for that alone.
    gate = "verify heuristics.mlgo --acl /usr --ssh board"
    assert gate in page
    for ours, theirs in {
        gate: f"{gate} --budget 15s 2> gate.txt || grep 'in f32, it is slower$' gate.txt",
        "tune mobilenet-v2": "tune net.onnx",
        "--acl /usr": f"--acl {acl}",
        "--ssh other-board": "--ssh board --ip g76",
        "--budget 5m": "--budget 15s --max-measurements 4",
    }.items():
        page = page.replace(ours, theirs)
    printed = follow(blocks(page))
    assert "For net.onnx in f32 on g76, the choice differs on 0 of" in printed
    assert_same_files(page, printed)
    assert "The GEMM kernels changed in 1 of 2" in printed

    loading, _, naming = (block.text for block in blocks(page, "cpp"))
    includes, _, statements = loading.partition("\n\n")
    Path("load.cpp").write_text(f"{includes}\nint main() {{\n{statements}{naming}}}\n")
    shell(str(compile_with_acl("load.cpp")))
