"""picks.py, in programs that have no mlgo."""

import json
import re
from textwrap import dedent

import pytest

INSTALLED = "import picks\npicks.install()\nfrom kernels import *\n"
CAPTURE = """
import torch.utils._triton
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
torch.utils._triton.has_triton = lambda: True
graphs = []  # the blocks of the configs in each

def backend(graph, inputs):
    (node,) = (x for x in graph.graph.nodes if "kernel_idx" in x.kwargs)
    kernel = kernel_side_table.get_kernel(node.kwargs["kernel_idx"])
    graphs.append([config.kwargs["BLOCK"] for config in kernel.configs])
    return lambda *inputs: []

captured = torch.compile(backend=backend, dynamic=True, fullgraph=True)
"""


@pytest.fixture
def tuned(program, mlgo_cli, tmp_path, tmp_path_factory):
    """The folder has picks for both kernels. They are made once for each process of the tests."""
    command = program("for n in range(100, 1100, 50):\n    double(n), add(n)")
    if not (kept := tmp_path_factory.getbasetemp() / "picks.py").exists():
        mlgo_cli("collect", "--triton", command, "--level", "exhaustive")
        mlgo_cli("train")
        mlgo_cli("export", kept)
    (tmp_path / "picks.py").write_bytes(kept.read_bytes())


def warnings_in(done):
    return re.findall(r"UserWarning: (.*), so Triton tunes by itself", done.stderr)


@pytest.mark.parametrize("start", [INSTALLED, "from kernels import *\nimport picks\npicks.install()\n"])
def test_new_keys_take_their_trees_config_with_no_timing(tuned, python, start):
    done = python(start + "print([double(n) for n in (333, 777, 5000, 40)], add(334), add(778), TIMED)")
    assert done.stdout == "[64, 128, 128, 16] 64 128 []\n"  # on 40, the pruner leaves 16 and the wrong 32
    assert not done.stderr


def test_an_unseen_flag_or_type_goes_back_to_triton_with_one_warning(tuned, python):
    code = """
print(add(333), add(777), len(TIMED), add(334), len(TIMED))
double_kernel[(1,)](*torch.zeros(3, 1, dtype=torch.float64), 1)
"""
    done = python(INSTALLED + code)
    assert done.stdout == "64 128 6 64 6\n"
    assert warnings_in(done) == [
        "add_kernel has a flag or word in its key that it was not tuned for",
        "double_kernel was not tuned for f64",
    ]


def test_a_changed_kernel_goes_back_to_triton_but_a_comment_is_no_change(tuned, python, tmp_path):
    code = (tmp_path / "kernels.py").read_text().replace("return 2 * values", "return values + values")
    (tmp_path / "kernels.py").write_text(code.replace("tl.store(block, 0)", "tl.store( block, 0)  # done"))
    launch = "for n in 100, 101:\n    double_kernel[(1,)](*torch.zeros(3, n), n)\n"
    done = python(INSTALLED + "add(200); print(TIMED)\n" + launch + "print(TIMED)")
    assert done.stdout == "[]\n[32, 64, 16, 32, 64, 16]\n"
    assert warnings_in(done) == ["double_kernel has changed since it was tuned"]


def test_another_gpu_goes_back_to_triton(tuned, python, tmp_path):
    picks = tmp_path / "picks.py"
    picks.write_text(picks.read_text().replace(" triton-interpreter ", " nvidia-h200 "))
    done = python(INSTALLED + "print(add(200), add(900), len(TIMED))")
    assert done.stdout == "64 128 6\n"
    assert warnings_in(done) == ["there are no picks for Triton's interpreter"]


def test_a_config_that_the_gpu_cannot_hold_gives_way_to_the_next(tuned, python):
    code = """
from triton.runtime.errors import OutOfResources
run, most = double_kernel.fn.run, 64

def limited(*args, **kwargs):
    if kwargs["BLOCK"] > most:
        raise OutOfResources(kwargs["BLOCK"], most, "shared memory")
    return run(*args, **kwargs)

double_kernel.fn.run = limited
print(double(900) in (16, 64), double(900) in (16, 64), TIMED)
most = 128
print(double(901))
most = 0
try:
    double(902)
except OutOfResources:
    print("none fits")
"""
    assert python(INSTALLED + code).stdout == "True True []\n128\nnone fits\n"


def test_torch_compile_captures_one_config_and_one_graph_for_each_leaf(tuned, python, tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")  # Dynamo knows only compiled kernels; nothing is launched
    code = (
        CAPTURE
        + """
@captured
def compiled(x, y, total):
    n = x.shape[0]
    double_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, total, n)

for n in 301, 333, 377, 401, 444, 651, 702, 777, 808, 888, 901, 999:
    compiled(torch.ones(n), torch.ones(n), torch.ones(1))
print(graphs)
"""
    )
    done = python(INSTALLED + code)
    assert json.loads(done.stdout) == [[64], [128]]
    assert not warnings_in(done)

    picks = tmp_path / "picks.py"
    picks.write_text(picks.read_text().replace(" triton-interpreter ", " nvidia-h200 "))
    done = python(INSTALLED + code)
    assert json.loads(done.stdout) == [[32, 256, 128, 64, 16]]
    assert len(warnings_in(done)) == 1


def test_flags_words_and_absent_keys_eagerly_and_under_torch_compile(program, python, mlgo_cli, monkeypatch):
    kernel = """
CONFIGS = [triton.Config({"BLOCK": size}) for size in (128, 64)]

@triton.autotune(CONFIGS, key=["n", "on", "mode", "scale", "absent"], do_bench=made_up_time)
@triton.jit
def fill(x, n, scale, on: tl.constexpr, mode: tl.constexpr, BLOCK: tl.constexpr, absent: tl.constexpr = 0):
    tl.store(x, scale)

def launch(x):
    fill[(1,)](x, x.shape[0], 0.5, on=True, mode="two\\nlines ")
"""
    mlgo_cli("tune", "--triton", program(kernel + "launch(torch.ones(200))"))
    done = python(INSTALLED + kernel + "launch(torch.ones(222))\nprint(fill.best_config.kwargs, TIMED)")
    assert (done.stdout, done.stderr) == ("{'BLOCK': 64} []\n", "")
    monkeypatch.delenv("TRITON_INTERPRET")
    done = python(INSTALLED + kernel + CAPTURE + "captured(launch)(torch.ones(222))\nprint(graphs)")
    assert (done.stdout, warnings_in(done)) == ("[[64]]\n", [])


def cache_file(folder, n, times_ms):
    """As Triton writes one."""
    options = {"num_warps": 4, "num_ctas": 1, "num_stages": 3, "maxnreg": None, "pre_hook": None}
    timings = [[{"kwargs": {"BLOCK": block}, **options}, [ms] * 3] for block, ms in times_ms.items()]
    (folder := folder / f"cache/HASH{n}").mkdir(parents=True)
    content = {"key": [n, *["torch.float32"] * 3], "configs_timings": timings}
    (folder / "double_kernel.autotune.json").write_text(json.dumps(content))


def test_tritons_cache_becomes_picks(program, python, mlgo_cli, tmp_path):
    for n in range(300, 1100, 50):
        cache_file(tmp_path, n, {16: float("inf"), 64: 1 + (n < 600), 256: 1 + (n >= 600)})
    (tmp_path / "cache/HASH300/cut.autotune.json").write_text('{"key": [')
    assert (
        "--keys M,N,K. Here they are such as double_kernel ["
        in mlgo_cli("import", "cache", fails=True).stderr
    )
    done = mlgo_cli("import", "cache", "--keys", "n", "--ip", "triton-interpreter")
    assert "skipped 1 damaged file" in done.stderr
    assert re.search(r"^300,f32,.*'BLOCK': 256.*,1000(\.0)?,ok", mlgo_cli("dump").stdout, re.MULTILINE)
    assert "mlgo export picks.py" in mlgo_cli("train").stderr
    mlgo_cli("export", "picks.py")
    assert python(INSTALLED + "print(double(333), double(888), TIMED)").stdout == "256 64 []\n"
    # No `import` statement can name this one.
    lines = dedent(mlgo_cli("export", "my-picks.py").stdout.partition("To call it:\n")[2])
    assert python(f"{lines}from kernels import *\nprint(double(333), TIMED)").stdout == "256 []\n"
