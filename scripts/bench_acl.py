"""Times `mlgo import` and `mlgo gemm-tuner` on many benchmark files, beside merely reading them.

python scripts/bench_acl.py [--files 50000]
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RECORDINGS = Path(__file__).parents[1] / "tests" / "data" / "gemm_tuner" / "results"
READ_ONLY = "import json, pathlib; [json.loads(f.read_bytes()) for f in pathlib.Path('in').iterdir()]"


def write_files(folder: Path, count: int) -> None:
    """The recorded files over and over, each with a new M, so that each is a cell of its own."""
    texts = [file.read_text() for file in sorted(RECORDINGS.glob("*/*"))]
    folder.mkdir()
    for number, text in zip(range(count), itertools.cycle(texts)):
        m = json.loads(text)["CommandLine"].split("=")[1].split(",")[0]
        text = text.replace(f"--example_args={m},", f"--example_args={1 + number // len(texts)},")
        (folder / f"{number}.mlgo_benchmark").write_text(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=50_000)
    count = parser.parse_args().files
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder, "in"), count)
        for name, arguments in {
            "json.loads alone": ("-c", READ_ONLY),
            "import": ("-m", "mlgo", "import", "in"),
            "import again": ("-m", "mlgo", "import", "in"),
            "gemm-tuner": ("-m", "mlgo", "gemm-tuner", "-b", "in", "-o", "out"),
        }.items():
            start, before = time.perf_counter(), os.times()
            done = subprocess.run(
                [sys.executable, *arguments], cwd=folder, check=True, capture_output=True, text=True
            )
            wall, cpu = time.perf_counter() - start, sum(os.times()[2:4]) - sum(before[2:4])
            said = done.stdout.partition("\n")[0]
            print(f"{name:<17} {count:,} files  {wall:5.1f} s wall  {cpu:5.1f} s CPU  {said}")


if __name__ == "__main__":
    main()
