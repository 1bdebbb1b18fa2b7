"""What the launch rule and the kernels need to know of a device. Plain data, with no driver behind it."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["discrete GPU", "integrated GPU", "CPU"]


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    kind: Kind
    driver: str
    compute_units: int
    max_group: int  # work-items
    local_bytes: int
    real_local: bool  # on a Mali or a CPU, local memory is only cached global memory
    memory_bytes: int
    max_buffer_bytes: int
    max_image: tuple[int, int] | None  # pixels across and down; None without images
    vector_width: int = 1  # floats in the widest register that a CPU's compiler uses
    wide_calls: bool = True  # whether a built-in may take or give a vector of over 32 bytes
    # The rest is found by probing.
    image_pitch: int | None = None  # the alignment in pixels of an image that views a buffer, if one can
    half_math: bool = False
    dot: str | None = None  # which spelling in dot.cl
    matrix: str | None = None  # which spelling in mma.cl, if it has matrix units

    @property
    def is_mali(self) -> bool:
        return "Mali" in self.name
