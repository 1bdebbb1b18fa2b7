"""A Triton matmul with 48 configs, as a bench file. It needs PyTorch, Triton and a GPU.

    mlgo tune bert-base --dtype f16 --bench examples/triton_matmul.py

An application then calls `matmul(a, b, pick(m, n, k, dtype="f16"))`, in place of `triton.autotune`.
The data types are f16 and bf16. With -nt after either, the right operand is stored transposed.
"""

import functools
import statistics

import torch
import triton
import triton.language as tl

TYPES = {"f16": torch.float16, "bf16": torch.bfloat16}
RUNS = 5
CACHE_BYTES = 256 << 20  # more than any GPU's L2
ROWS_A_GROUP = tl.constexpr(8)

device = torch.cuda.get_device_name()

candidates = [
    {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "num_warps": warps, "num_stages": stages}
    for m, n, warps, steps in (  # each step is a depth of K, and how many of those are in flight
        (128, 128, 8, ((64, 3), (64, 4), (32, 4), (128, 3))),
        (128, 128, 4, ((64, 3), (64, 4), (32, 4))),
        (128, 256, 8, ((64, 3), (64, 4), (32, 4))),
        (256, 128, 8, ((64, 3), (64, 4))),
        (64, 256, 4, ((64, 4), (32, 4))),
        (256, 64, 8, ((64, 4), (32, 4))),
        (128, 64, 4, ((64, 3), (64, 5), (128, 4), (32, 4))),
        (64, 128, 4, ((64, 3), (64, 5), (128, 4), (32, 4))),
        (64, 64, 4, ((64, 3), (64, 5), (128, 4), (32, 4))),
        (128, 32, 4, ((64, 4), (128, 4))),
        (64, 32, 4, ((64, 5), (128, 5), (256, 4))),
        (32, 128, 4, ((64, 4), (128, 4))),
        (32, 64, 4, ((64, 5), (128, 5))),
        (32, 32, 2, ((64, 5), (128, 5))),
        (32, 32, 4, ((256, 4),)),
        (16, 128, 4, ((64, 4), (128, 4))),
        (16, 64, 4, ((64, 5), (128, 5), (256, 4))),
        (16, 32, 2, ((64, 5), (128, 5), (256, 5))),
    )
    for k, stages in steps
]


# Triton compiles again for a size of 1 or a multiple of 16. That pays only where it aligns a row.
@triton.jit(do_not_specialize=["m"])
def kernel(
    a, b, c, m, n, k, b_stride_k, b_stride_n,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,  # noqa: N803
):  # fmt: skip
    """c[i] = a[i] @ b[i], with a and c row-major. A program sums one BLOCK_M x BLOCK_N tile in float32."""
    batch = tl.program_id(1).to(tl.int64)
    a, b, c = a + batch * m * k, b + batch * k * n, c + batch * m * n

    # Programs go down a few rows of tiles before they go across, so neighbours share operands in L2.
    tiles_a_group = ROWS_A_GROUP * tl.cdiv(n, BLOCK_N)
    top = tl.program_id(0) // tiles_a_group * ROWS_A_GROUP
    height = tl.minimum(tl.cdiv(m, BLOCK_M) - top, ROWS_A_GROUP)
    place = tl.program_id(0) % tiles_a_group
    rows = ((top + place % height) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    columns = (place // height * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, k, BLOCK_K):
        depths = start + tl.arange(0, BLOCK_K)
        across, down = depths[None, :], depths[:, None]
        left = tl.load(a + rows * k + across, (rows < m) & (across < k), 0.0)
        right = tl.load(b + down * b_stride_k + columns * b_stride_n, (down < k) & (columns < n), 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total.to(c.dtype.element_ty), (rows < m) & (columns < n))


def matmul(a, b, config, *, out=None, kernel=kernel):
    """(batch, m, k) by (batch, k, n), each matrix of under 2**31 elements. `b` may be transposed."""
    (batch, m, k), n = a.shape, b.shape[2]
    c = a.new_empty((batch, m, n)) if out is None else out

    def grid(sizes):
        return triton.cdiv(m, sizes["BLOCK_M"]) * triton.cdiv(n, sizes["BLOCK_N"]), batch

    kernel[grid](a, b, c, m, n, k, b.stride(1), b.stride(2), **config)
    return c


@functools.lru_cache(maxsize=1)  # a problem's candidates come together
def operands(problem):
    """The two operands, room for their product, and that product as PyTorch has it."""
    m, n, k, batch = problem.shape
    name = problem.dtype.removesuffix("-nt")
    if name not in TYPES:
        raise TypeError(f"this kernel has no {problem.dtype}: give --dtype f16, bf16, f16-nt or bf16-nt")
    random = functools.partial(torch.randn, device="cuda", dtype=TYPES[name])
    a = random(batch, m, k) / k**0.5  # so that the product's elements are near 1
    b = random(batch, k, n) if name == problem.dtype else random(batch, n, k).transpose(1, 2)
    expected = a @ b
    return a, b, torch.empty_like(expected), expected


@functools.cache
def scratch():
    return torch.empty(CACHE_BYTES // 4, dtype=torch.int32, device="cuda")


def device_time(run, head_start=24):
    """The median microseconds of some runs, each from a cold cache, as `triton.autotune` has them."""
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(RUNS)]
    for _ in range(head_start):  # the GPU must stay behind the host, or a time would include the launch
        scratch().zero_()
    for start, end in events:
        scratch().zero_()
        start.record()
        run()
        end.record()
    caught_up = events[0][0].query()
    torch.cuda.synchronize()
    if caught_up and head_start < 500:
        return device_time(run, 2 * head_start)
    return statistics.median(1000 * start.elapsed_time(end) for start, end in events)


def measure(problem, candidate):
    a, b, c, expected = operands(problem)
    matmul(a, b, candidate, out=c.fill_(float("nan")))
    error = (c - expected).abs_().max().item()
    if not error <= 16 * torch.finfo(c.dtype).eps:  # a few roundings of the largest element, which is near 6
        raise ArithmeticError(f"the product is wrong by {error}")
    return device_time(lambda: matmul(a, b, candidate, out=c))
