"""The family of kernels/staged.cl, whose work-group shares panels of both operands through local memory."""

from collections.abc import Iterator

from mlgo.opencl.plan.device import Device
from mlgo.opencl.plan.families import gpu
from mlgo.opencl.plan.launch import Launch, Macros, Tiling
from mlgo.opencl.plan.layout import ceil_div

# A group, and a panel's depth in bytes. Each is a build of its own, so there are few.
_SHAPES = (((16, 8, 1), 32), ((16, 8, 1), 64), ((8, 8, 2), 64), ((8, 4, 4), 128))
_SMALLEST_TILE = 8  # sums; a smaller one reuses too little of a panel to pay for the barriers
_LOAD_OPERATIONS = 0.6  # for each value read from a panel, with a share of putting it there
_WAIT_CYCLES = 250  # half the latency of global memory, since the next panel is already on its way


class StagedLaunch(Launch):
    """For large products, on a GPU whose local memory is real."""

    family = "staged"
    sources = ("dot", "operand", "tile", "panel", "staged")
    splits_k = True

    @classmethod
    def options(cls, device: Device, tiling: Tiling) -> Iterator[Launch]:
        whole_steps = tiling.step.bit_count() == 1  # every depth is a power of two
        if (
            device.kind != "CPU"
            and device.real_local
            and tiling.m0 * tiling.n0 >= _SMALLEST_TILE
            and whole_steps
        ):
            for group, depth_bytes in _SHAPES:
                launch = cls(group, max(tiling.step, depth_bytes // tiling.lanes.size))
                if gpu.fits(launch, device, tiling):
                    yield launch

    def cycles(self, device: Device, tiling: Tiling) -> float:
        turns, slices = ceil_div(tiling.k, self.depth), (self.group or (1, 1, 1))[2]
        return gpu.cycles(
            self,
            device,
            tiling,
            turns=turns,
            depth=turns * self.depth / slices,
            load_operations=_LOAD_OPERATIONS,
            wait_cycles=_WAIT_CYCLES,
        )

    def macros(self, tiling: Tiling) -> Macros:
        x, y, slices = self.group or (1, 1, 1)
        sizes = {"RHS_TILES": x, "LHS_TILES": y, "SLICES": slices, "DEPTH": self.depth}
        return {**super().macros(tiling), **sizes}

    def local_bytes(self, tiling: Tiling) -> int:
        """Two pairs of padded panels, whose memory the slices' sums then reuse."""
        x, y, _ = self.group or (1, 1, 1)
        lanes, m0, n0 = tiling.lanes, tiling.m0, tiling.n0
        panels = 2 * self.depth * (y * m0 + lanes.chunk(m0) + x * n0 + lanes.chunk(n0)) * lanes.size
        return max(panels, super().local_bytes(tiling))
