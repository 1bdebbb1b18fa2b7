"""Kernels for the tests' programs. Their `do_bench` makes times up, so the best config is known."""

import inspect

import torch
import triton
import triton.language as tl

TIMED = []  # a config for each call of a `do_bench`


def best_block(n):
    return 64 if n <= 500 else 128


def made_up_time(run, quantiles):
    """Milliseconds. A block of 32 is the fastest, and then `best_block`."""
    call = inspect.getclosurevars(run).nonlocals["full_nargs"]
    TIMED.append(call["BLOCK"])
    return [{32: 0.5, best_block(call["n"]): 1.0}.get(call["BLOCK"], 2.0)] * 3


def no_block_beyond_n(configs, named_args, **kwargs):
    return [config for config in configs if config.kwargs["BLOCK"] <= max(named_args["n"], 16)]


@triton.jit
def twice(values):
    return 2 * values


@triton.autotune(
    [triton.Config({"BLOCK": size}) for size in (32, 256, 128, 64, 16)],
    key=["n"],
    prune_configs_by={"early_config_prune": no_block_beyond_n},
    reset_to_zero=["total"],
    do_bench=made_up_time,
)
@triton.jit
def double_kernel(x, y, total, n, BLOCK: tl.constexpr):  # noqa: N803
    """y = 2 x, and `total` gains the sum of x. A block of 32 leaves the last value of y unwritten."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + places, places < n, 0.0)
    tl.store(y + places, twice(values), places < n - (BLOCK == 32))
    tl.atomic_add(total, tl.sum(values.to(tl.float32)))


def double(n, dtype=torch.float32):
    """Launch the kernel, check its results, and give the block that it took."""
    x, y, total = torch.rand(n, dtype=dtype), torch.zeros(n, dtype=dtype), torch.zeros(1)
    if (n, str(dtype), str(dtype), "torch.float32") not in double_kernel.cache:
        total += 1000  # Triton clears it after tuning a new key
    double_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y, total, n)
    assert torch.equal(y, 2 * x)
    torch.testing.assert_close(total[0], x.float().sum())
    return double_kernel.best_config.kwargs["BLOCK"]


class CountingAutotuner(triton.runtime.Autotuner):
    """As packages have them."""

    runs = 0

    def run(self, *args, **kwargs):
        self.runs += 1
        return super().run(*args, **kwargs)


def tell_the_block(arguments):
    arguments["block"].fill_(arguments["BLOCK"])


def counting_autotune(function):
    configs = [triton.Config({"BLOCK": size}, pre_hook=tell_the_block) for size in (256, 128, 64)]
    return CountingAutotuner(
        function, function.arg_names, configs, ["n", "EVEN"], None, ["y"], do_bench=made_up_time
    )


@triton.heuristics({"EVEN": lambda arguments: arguments["n"] % 2 == 0})
@counting_autotune
@triton.heuristics({"STEP": lambda arguments: arguments["BLOCK"] // 2})
@triton.jit
def add_kernel(x, y, block, n, EVEN: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr):  # noqa: N803
    """y += x, in place. It needs the config's hook and both heuristics."""
    places = tl.program_id(0) * tl.load(block) + tl.arange(0, 2 * STEP)
    tl.store(y + places, tl.load(x + places, places < n) + tl.load(y + places, places < n), places < n)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(block, 0)


def add(n):
    x, y, block = torch.rand(n), torch.ones(2 * n), torch.zeros(1, dtype=torch.int32)
    add_kernel[lambda meta: (triton.cdiv(n, meta["BLOCK"]),)](x, y[n:], block, n=n)
    assert torch.equal(y, torch.cat([torch.ones(n), x + 1]))
    return add_kernel.fn.best_config.kwargs["BLOCK"]
