"""An ordinary Triton program: a matmul under `triton.autotune`, on many shapes. It knows nothing of mlgo.

mlgo tune --triton "python examples/triton_matmul.py"
"""

import argparse
import random

import torch
import triton
import triton.language as tl

WIDTHS = 256, 512, 768, 1024, 2048, 3072, 4096  # of transformers' layers
ROWS_A_GROUP = tl.constexpr(8)

CONFIGS = [
    triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, num_warps=warps, num_stages=stages)
    for m, n, warps, steps in (  # each step is a depth of K, and how many of those are in flight
        (128, 256, 8, ((64, 3), (64, 4))),
        (128, 128, 8, ((64, 3), (64, 4), (128, 3))),
        (128, 64, 4, ((64, 5), (128, 4))),
        (64, 128, 4, ((64, 5), (128, 4))),
        (64, 64, 4, ((64, 5), (128, 4))),
        (64, 32, 4, ((128, 5), (256, 4))),
        (32, 32, 4, ((256, 4),)),
        (16, 64, 4, ((128, 5), (256, 4))),
        (16, 32, 2, ((128, 5), (256, 5))),
    )
    for k, stages in steps
]


# Triton compiles again for a size of 1 or a multiple of 16. That pays only where it aligns a row.
@triton.autotune(CONFIGS, key=["m", "n", "k"])
@triton.jit(do_not_specialize=["m"])
def matmul_kernel(
    a, b, c, m, n, k,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,  # noqa: N803
):  # fmt: skip
    """c = a @ b, all row-major. A program sums one BLOCK_M x BLOCK_N tile in float32."""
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
        right = tl.load(b + down * n + columns, (down < k) & (columns < n), 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total.to(c.dtype.element_ty), (rows < m) & (columns < n))


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty((m, n))

    def grid(sizes):
        return (triton.cdiv(m, sizes["BLOCK_M"]) * triton.cdiv(n, sizes["BLOCK_N"]),)

    matmul_kernel[grid](a, b, c, m, n, k)
    return c


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--shapes", type=int, default=200)
    parser.add_argument("--largest", type=int, default=4096, help="of any size")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    draw, device = random.Random(arguments.seed), "cuda" if torch.cuda.is_available() else "cpu"
    for _ in range(arguments.shapes):
        m = round(arguments.largest ** draw.random())
        n, k = (min(width, arguments.largest) for width in draw.choices(WIDTHS, k=2))
        a, b = torch.randn(m, k, device=device).div(k**0.5).half(), torch.randn(k, n, device=device).half()
        torch.testing.assert_close(matmul(a, b).float(), a.float() @ b.float(), atol=0.01, rtol=0.01)
    print(f"{arguments.shapes} products are right.")


if __name__ == "__main__":
    main()
