"""The examples and figures of the reference pages, wherever no particular device is needed."""

import re
from importlib.metadata import version
from pathlib import Path

import pytest

from mlgo.acl import rules
from tests.manual.pages import PAGES, ROOT, blocks, follow, read, shell

BENCHMARKS = {path.name for path in ROOT.glob("scripts/benchmarks/bench_*.py")}
MADE_WITH = re.search(r"numpy (\S+) and scikit-learn (\S+)\.", read("models/README.md")).groups()
SAME_LIBRARIES = all(
    version(name).startswith(f"{made}.")
    for name, made in zip(("numpy", "scikit-learn"), MADE_WITH, strict=True)
)
same_libraries = pytest.mark.skipif(not SAME_LIBRARIES, reason="other libraries may learn other trees")


def row(text, start):
    """The numbers of the one line that starts so."""
    (line,) = (line for line in text.splitlines() if " ".join(line.split()).startswith(start))
    return [float(number) for number in re.findall(r"\d+\.?\d*", " ".join(line.split())[len(start) :])]


@pytest.mark.parametrize("page", ["python.md", "training.md"])
def test_python_examples_run(page, clone):
    Path("examples.py").write_text("\n".join(block.text for block in blocks(read(f"docs/{page}"), "python")))
    shell("python examples.py")


@pytest.mark.parametrize("page", ["acl.md", "performance.md", "training.md"])
def test_commands_print_what_is_shown(page, clone):
    assert follow(blocks(read(f"docs/{page}"), "console"), figures=SAME_LIBRARIES)


def test_no_other_page_has_an_example_that_is_never_run():
    with_examples = {
        page.name for page in PAGES if any(blocks(page.read_text(), kind) for kind in ("python", "console"))
    }
    guides = {"README.md", "mali.md", "matmul.md", "own-kernels.md", "triton.md"}
    assert with_examples == guides | {"acl.md", "performance.md", "python.md", "training.md"}


@pytest.mark.parametrize("script", sorted(BENCHMARKS))
def test_a_benchmark_starts(script, clone):
    assert shell(f"python scripts/benchmarks/{script} --help").startswith(f"usage: {script}")


def test_the_leaves_of_the_file_add_up():
    page = read("docs/training.md")
    in_trees = re.findall(r"\d+", re.search(r"strategy \d.*", page)[0])
    in_tree = re.search(r"A tree of (\d+) leaves", page)[1]
    assert f"The tree of {in_tree} leaves has become {sum(map(int, in_trees))}." in page


@same_libraries
def test_the_gain_over_acls_own_choice(clone):
    page = read("docs/performance.md")
    (command,) = (block.text for block in blocks(page, "sh") if "--defaults" in block.text)
    printed = shell(command)
    share, *_, leaves, gain, slower = row(printed, "acl_h200_f32 100 % mlgo")
    assert row(page, "| All |") == [round(gain, 2), slower, round(share, 1), leaves]
    assert f"[{gain:.2f}x as fast" in read("README.md")

    # Which tenth is timed turns on how the CPU's BLAS rounds, so the page gives ranges.
    share, *_, leaves, gain, slower = row(printed, "acl_h200_f32 10 % mlgo")
    bounds, figures = row(page, "| A tenth |"), (round(gain, 2), slower, round(share, 1), leaves)
    for low, figure, high in zip(bounds[::2], figures, bounds[1::2], strict=True):
        assert low <= figure <= high


@same_libraries
def test_the_share_of_best_with_all_timings(clone):
    printed = shell("python scripts/benchmarks/bench_learn.py datasets/acl_h200_f32.csv.gz --percent 100")
    ours, plain, classifier, single = (
        row(printed, f"acl_h200_f32 100 % {learner}")
        for learner in ("mlgo", "regression tree", "classifier", "best single")
    )
    measured = [ours[0], plain[0], ours[1], plain[1], ours[5], plain[5], classifier[0], single[0]]
    shown = row(read("docs/performance.md"), "| ACL's kernels, NVIDIA H200 |")[4:]
    assert shown == pytest.approx(measured, abs=0.051)


@pytest.mark.parametrize("dtype", ["f32", "f16", "qasymm8"])
def test_the_number_of_configs_at_each_level(dtype):
    counts = [len(rules.candidates(dtype, level, images=True)) for level in ("rapid", "normal", "exhaustive")]
    assert row(read("docs/acl.md"), f"| {dtype} | {counts[0]} |")[:2] == counts[1:]


def test_the_size_of_general(folder):
    problems = re.search(r"(\d+) problems", shell("mlgo shapes general"))[1]
    assert f"{problems} in all" in read("docs/shapes.md")
