"""Where a pyopencl array's values lie, so that the kernels can use it in place."""

from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl.array import Array

from mlgo.opencl.plan.job import View
from mlgo.opencl.plan.plan import MAX_VALUES
from mlgo.runtime.matmul.signature import ArrayShape

_SOME_ADDRESS = 1 << 12


def view_of(array: Array, batch: ArrayShape, rows: bool, columns: bool) -> View | None:
    """`array` broadcast over `batch`; None if a View cannot describe it. A vector lacks rows or columns."""
    return _view(array.shape, array.strides, array.offset, array.dtype.itemsize, batch, rows, columns)


@lru_cache(maxsize=4096)
def _view(
    shape: ArrayShape,
    strides: ArrayShape,
    offset: int,
    item: int,
    batch: ArrayShape,
    rows: bool,
    columns: bool,
) -> View | None:
    axes = [(size, stride if size > 1 else 0) for size, stride in zip(shape, strides, strict=True)]
    end = offset + sum((size - 1) * stride for size, stride in axes if stride > 0)
    if offset % item or any(stride % item for _, stride in axes) or end // item > MAX_VALUES:
        return None
    width, col = axes.pop() if columns else (1, 0)
    _, row = axes.pop() if rows else (1, 0)
    batch_strides = [0] * (len(batch) - len(axes)) + [stride for _, stride in axes]
    levels = _merged(list(zip(batch, batch_strides, strict=True)))
    if len(levels) > 2:
        return None
    (_, outer), (period, inner) = [(1, 0)] * (2 - len(levels)) + levels
    return View(
        offset // item, period, outer // item, inner // item, row // item, col // item if width > 1 else 1
    )


def _merged(axes: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Sizes and strides, with neighbours joined wherever one stride steps through both."""
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size > 1:
            merged.append((size, stride))
    return merged


def overlap(one: Any, other: Any) -> bool:
    """Whether two arrays share a byte. Slices that interleave do not."""
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray):
        return bool(np.shares_memory(one, other))
    if not (isinstance(one, Array) and isinstance(other, Array) and one.size and other.size):
        return False
    (home, start), (other_home, other_start) = _place(one.base_data), _place(other.base_data)
    return home == other_home and np.shares_memory(_stand_in(one, start), _stand_in(other, other_start))


def _place(data: Any) -> tuple[int | None, int]:
    """The allocation that `data` is part of, and where in it `data` starts."""
    if not isinstance(data, cl.MemoryObjectHolder):
        return None, data.svm_ptr  # shared virtual memory has one space of addresses
    parent: Any = data.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    start: Any = data.get_info(cl.mem_info.OFFSET)
    return (parent or data).int_ptr, start


def _stand_in(array: Array, start: int) -> NDArray[Any]:
    """A numpy array of the same layout, at an address that is never read."""
    data = _SOME_ADDRESS + start + array.offset, True
    layout = {"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str}
    return np.asarray(SimpleNamespace(__array_interface__={"version": 3, "data": data, **layout}))
