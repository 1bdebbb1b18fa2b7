"""Which files travel with a bench file to a farm's workers."""

import pickle
from contextlib import closing
from pathlib import Path

from mlgo.benches.opening import BenchOpener
from mlgo.options import BenchOptions

FILES = {
    "kernels.py": """
        import os
        from helper import launch

        candidates, device = [8, 16], os.path.dirname(__file__)

        def measure(problem, candidate):
            return launch("gemm.c", open("weights.bin"))
        """,
    "helper.py": "def launch(source, weights):\n    return 40\n",
    "gemm.c": '#include "parts/tile.h"\nint gemm = 50;',
    "parts/tile.h": "int tile = 60;",
    "weights.bin": "70",
    "other.py": "80",
}


def test_what_it_imports_or_names_travels_to_a_worker_whose_copy_differs(write):
    bench, *_ = (write(text, name) for name, text in FILES.items())
    sent = pickle.dumps(BenchOpener(BenchOptions(bench=bench)))
    with closing(pickle.loads(sent).open_as_worker()) as theirs:
        assert theirs.describe().setup.device == str(bench.parent)
    write("int tile = 61;", "parts/tile.h")
    with closing(pickle.loads(sent).open_as_worker()) as theirs:
        folder = Path(theirs.describe().setup.device)
        arrived = {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}
    assert arrived == FILES.keys() - {"other.py"}
