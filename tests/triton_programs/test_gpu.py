"""What the interpreter cannot show. These need a GPU that PyTorch can use."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples/triton_matmul.py"

pytestmark = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="there is no NVIDIA GPU")

COPY = """
import torch, triton, triton.language as tl, triton.testing
from triton.tools.tensor_descriptor import TensorDescriptor

def set_block(arguments):
    for name in "x", "y":
        arguments[name].block_shape = [arguments["ROWS"], 256]

# The last config needs more shared memory than any GPU has, and the first is wrong.
@triton.autotune([triton.Config({"ROWS": x}, pre_hook=set_block) for x in (4, 8, 32, 256)], key=["m"])
@triton.jit
def copy_kernel(x, y, m, ROWS: tl.constexpr):
    y.store([tl.program_id(0) * ROWS, 0], x.load([tl.program_id(0) * ROWS, 0]) + (ROWS == 4))

def copy(m):
    x = torch.randn(m, 256, device="cuda")
    y = torch.empty_like(x)
    descriptors = [TensorDescriptor.from_tensor(tensor, [1, 256]) for tensor in (x, y)]
    copy_kernel[lambda meta: (triton.cdiv(m, meta["ROWS"]),)](*descriptors, m)
    assert torch.equal(x, y)
"""


@pytest.fixture(autouse=True)
def _has_triton():
    pytest.importorskip("triton")


def run(folder, code):
    (folder / "use.py").write_text(code)
    done = subprocess.run([sys.executable, "use.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "tunes by itself" not in done.stderr
    return done.stdout


def test_the_example_under_inductor_and_in_a_cuda_graph(mlgo_cli, tmp_path):
    shutil.copy(EXAMPLE, tmp_path)
    done = mlgo_cli("tune", "--triton", shlex.join([sys.executable, EXAMPLE.name]), "--json")
    assert "wrong" not in done.stderr
    assert json.loads(done.stdout)[0]["autotune"]["left_out"]
    code = """
import torch, triton.testing, picks
from triton_matmul import matmul, matmul_kernel
from torch._inductor.utils import run_and_get_code
picks.install()
triton.testing.do_bench = None

compiled = torch.compile(matmul, dynamic=True, fullgraph=True)
for m in 3, 700, 701, 3000:
    a, b = torch.randn(m, 1024, device="cuda").half(), torch.randn(1024, 2048, device="cuda").half()
    product, sources = run_and_get_code(compiled, a, b)
    assert torch.equal(product, matmul(a, b))
    assert sources and all(source.count("'num_stages'") == 1 for source in sources), sources

with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    product = matmul(a[:2998], b)
graph.replay()
print(torch.equal(product, matmul(a[:2998], b)))
"""
    assert run(tmp_path, code) == "True\n"


def test_descriptors_on_two_ranks(mlgo_cli, tmp_path):
    (tmp_path / "kernels.py").write_text(COPY)
    (tmp_path / "rank.py").write_text(
        """
import torch.distributed as distributed
from kernels import copy
distributed.init_process_group("gloo")
for m in 1000, 50_000 + distributed.get_rank():
    copy(m)
    distributed.barrier()
distributed.destroy_process_group()
"""
    )
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2", "rank.py"]
    done = mlgo_cli("tune", "--triton", shlex.join([sys.executable, *launcher]), "--json")
    (verdict,) = json.loads(done.stdout)
    assert {x["m"]: x["count"] for x in verdict["problems"]} == {1000: 2, 50_000: 1, 50_001: 1}
    assert verdict["autotune"]["compiled"] == 3
    assert "3 cells wrong, first py:{'ROWS': 4" in done.stderr
    code = "import kernels, picks, triton\npicks.install()\ntriton.testing.do_bench = None\nkernels.copy(777)"
    run(tmp_path, code)
