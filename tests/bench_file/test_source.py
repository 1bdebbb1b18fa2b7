"""Which edits of a bench file start a new setup, and which files travel with it."""

import pickle
from contextlib import closing
from pathlib import Path

import pytest

from mlgo.benches.opening import BenchOpener, open_bench
from mlgo.options import BenchOptions

FILES = {
    "kernels.py": '''
        """A bench."""
        import os
        from helper import SIZES, launch

        SCALE, TABLE, KERNELS = 2, {}, {}
        TABLE["warps"] = 4
        os.environ["THREADS"] = "1"
        status = os.system("cc -O2")
        BLOCKS = [8, 16]
        BLOCKS.append(32)
        candidates = [{"block": block} for block in BLOCKS + SIZES]
        for size in (64, 128):
            candidates.append({"block": size})
        device = "one"

        def register(function):
            KERNELS[function.__name__] = function

        @register
        def direct():
            return 10

        def unused():
            return 20

        def cost(block):
            return SCALE * block * TABLE["warps"]  # a remark

        def valid(problem, candidate):
            return problem.n % 16 == 0

        def measure(problem, candidate):
            """Times it."""
            size = candidate["block"]
            open("calls.log", "a").write(str(candidates.index(candidate)))
            return cost(size) + launch("gemm.c") + KERNELS["direct"]()

        if __name__ == "__main__":
            print(measure(None, 30))
        ''',
    "helper.py": "SIZES = list([256])\ndef launch(source):\n    return 40\n",
    "gemm.c": '#include "parts/tile.h"\nint gemm = 50;',
    "parts/tile.h": "int tile = 60;",
    "calls.log": "70",
    "other.py": "80",
}


def version(path):
    with closing(open_bench(BenchOptions(bench=path))) as bench:
        return bench.describe().setup.kernels


@pytest.fixture
def bench(write):
    return [write(text, name) for name, text in FILES.items()][0]  # noqa: RUF015


@pytest.mark.parametrize(
    ("name", "old", "new", "is_new_setup"),
    [
        ("kernels.py", "cost(size) +", "cost(size) -", True),
        ("kernels.py", "SCALE * block", "SCALE / block", True),
        ("kernels.py", "= 2, {}", "= 3, {}", True),
        ("kernels.py", '["warps"] = 4', '["warps"] = 8', True),
        ("kernels.py", '= "1"', '= "2"', True),
        ("kernels.py", "return 10", "return 11", True),
        ("kernels.py", "-O2", "-O3", True),
        ("helper.py", "40", "41", True),
        ("gemm.c", "50", "51", True),
        ("parts/tile.h", "60", "61", True),
        ("kernels.py", "[8, 16]", "[4, 8, 16]", False),
        ("kernels.py", "append(32)", "extend([32, 48])", False),
        ("kernels.py", "(64, 128)", "(64, 96, 128)", False),
        ("kernels.py", "# a remark", "# another\n\n", False),
        ("kernels.py", "Times it.", "Times one run.", False),
        ("kernels.py", "import os", "import os, sys\nprint('loading')", False),
        ("kernels.py", "return 20", "return 21", False),
        ("kernels.py", "% 16", "% 8", False),
        ("kernels.py", "None, 30", "None, 31", False),
        ("helper.py", "[256]", "[256, 512]", False),
        ("calls.log", "70", "71", False),
    ],
)
def test_only_what_measure_uses_makes_the_version(bench, name, old, new, is_new_setup):
    before, file = version(bench), bench.parent / name
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    assert (version(bench) != before) == is_new_setup


def test_a_kernel_that_is_looked_up_by_name_counts(write):
    text = "candidates = [1]\ndef fast(): return {}\ndef measure(_, candidate): return globals()[candidate]()"
    assert version(write(text.format(1))) != version(write(text.format(2)))


def test_what_it_imports_or_names_travels_with_it(bench):
    bench.write_text(bench.read_text().replace('device = "one"', "device = os.path.dirname(__file__)"))
    sent = pickle.dumps(BenchOpener(BenchOptions(bench=bench)))
    bench.unlink()
    with closing(pickle.loads(sent).open_as_worker()) as theirs:
        folder = Path(theirs.describe().setup.device)
        arrived = {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}
    assert arrived == FILES.keys() - {"other.py"}
