"""Time and peak memory of reading a large model, timing table and list of shapes, each in a fresh process.

Usage: python scripts/benchmarks/bench_shapes.py [--dim NAME=N]... [NETWORK]...

With no NETWORK it builds a transformer of about 100 MB. Needs the onnx extra.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

RUNS = 3
READ_TABLE = "import sys; from mlgo.tables.timings import read_table; read_table(sys.argv[1:])"

# As an exporter writes a block: the shape that splits the heads is computed from the tensor's own.
BLOCK = """q# = MatMul(x#, wq#)  k# = MatMul(x#, wk#)  v# = MatMul(x#, wv#)
s# = Shape(q#)  outer# = Slice(s#, zero, two)  width# = Gather(s#, two)  head# = Div(width#, heads)
to# = Concat<axis=0>(outer#, heads, head#)
qr# = Reshape(q#, to#)  kr# = Reshape(k#, to#)  vr# = Reshape(v#, to#)
qt# = Transpose<perm=[0,2,1,3]>(qr#)  kt# = Transpose<perm=[0,2,3,1]>(kr#)
vt# = Transpose<perm=[0,2,1,3]>(vr#)
a# = MatMul(qt#, kt#)  p# = Softmax(a#)  c# = MatMul(p#, vt#)
ct# = Transpose<perm=[0,2,1,3]>(c#)  cr# = Reshape(ct#, s#)  o# = MatMul(cr#, wo#)
u# = MatMul(o#, wu#)  r# = Relu(u#)  x@ = MatMul(r#, wd#)
"""


def write_transformer(path: Path, blocks: int = 15, width: int = 384) -> None:
    import numpy as np
    import onnx

    body = "".join(BLOCK.replace("#", str(i)).replace("@", str(i + 1)) for i in range(blocks))
    header = '<ir_version: 8, opset_import: ["": 17]>'
    model = onnx.parser.parse_model(f"{header} g (float[1,128,{width}] x0) => () {{ {body} }}")
    shapes = dict.fromkeys("qkvo", (width, width)) | {"u": (width, 4 * width), "d": (4 * width, width)}
    arrays = {f"w{w}{i}": np.ones(shape, np.float32) for i in range(blocks) for w, shape in shapes.items()}
    arrays |= {"zero": np.array([0]), "two": np.array([2]), "heads": np.array([12])}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in arrays.items())
    onnx.save(model, path)


def write_table(path: Path, problems: int = 1000, candidates: int = 500) -> None:
    chance = random.Random(0)
    with path.open("w") as file:
        file.write("m,n,k,b,candidate,time_us\n")
        for m in range(1, problems + 1):
            for h0 in range(candidates):
                file.write(
                    f"{m},256,512,1,reshaped-only-rhs[4 4 4 {h0} 1 0 0],{chance.uniform(1, 1e4):.2f}\n"
                )


def write_shapes(path: Path, named: bool, rows: int = 1_000_000) -> None:
    """All but a few rows differ, so nothing merges."""
    chance = random.Random(0)
    with path.open("w") as file:
        file.write("m,n,k,b,dtype,count,name\n" if named else "m,n,k\n")
        for row in range(rows):
            m, n, k = (chance.randint(1, 8192) for _ in range(3))
            rest = f",{chance.randint(1, 64)},f16,{chance.randint(1, 9)},layer{row}" if named else ""
            file.write(f"{m},{n},{k}{rest}\n")


def measure(path: Path, arguments: list[str], *flags: str) -> None:
    walls, cpus, peaks = [], [], []
    for _ in range(RUNS):
        with tempfile.TemporaryFile() as log:
            start = time.perf_counter()
            child = subprocess.Popen([sys.executable, *arguments, *flags], stdout=log, stderr=log)
            _, status, usage = os.wait4(child.pid, 0)
            walls.append(time.perf_counter() - start)
            if status:
                log.seek(0)
                sys.exit(log.read().decode())
        cpus.append(usage.ru_utime + usage.ru_stime)
        peaks.append(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
    name = " ".join((path.name, *flags[:1]))
    print(
        f"{name:28} {path.stat().st_size / 1e6:6.0f} MB  wall {statistics.median(walls):5.2f} s  "
        f"CPU {statistics.median(cpus):5.2f} s  peak {max(peaks) / 1e6:4.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", type=Path, metavar="NETWORK")
    parser.add_argument("--dim", action="append", default=[], metavar="NAME=N")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        models, table = given.models or [Path(folder, "transformer.onnx")], Path(folder, "500000-rows.csv")
        if not given.models:
            with ProcessPoolExecutor(
                1
            ) as pool:  # a child inherits its parent's peak, so this one stays small
                pool.submit(write_transformer, models[0]).result()
        write_table(table)
        for model in models:
            measure(model, ["-m", "mlgo", "shapes", str(model), *(f"--dim={dim}" for dim in given.dim)])
        measure(table, ["-c", READ_TABLE, str(table)])
        plain, named = Path(folder, "million-shapes.csv"), Path(folder, "million-named.csv")
        write_shapes(plain, named=False)
        write_shapes(named, named=True)
        measure(plain, ["-m", "mlgo", "shapes", str(plain)])
        for flags in (), ("--json",), ("--dtype", "f32"), ("-o", str(Path(folder, "out.csv"))):
            measure(named, ["-m", "mlgo", "shapes", str(named)], *flags)


if __name__ == "__main__":
    main()
