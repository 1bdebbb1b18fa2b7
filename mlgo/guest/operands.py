"""Copies of a launch's operands, and whether two runs left the same results in them.

A copy is of a tensor's whole storage, so views keep their strides, their alignment and their overlaps.
"""

import copy
import math
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

_DEVICE_SHARE, _HOST_SHARE = 1 / 4, 1 / 2  # of their memory, for copies that are kept
_ROUNDINGS = 4  # of a 16-bit type, by which a result may differ
_TF32_EPSILON = 2.0**-10
_CHUNK = 1 << 24  # values compared at once

Memory = Any
"""A storage, as a flat tensor of bytes."""


class NoRoomError(Exception):
    """The copies that are kept have taken their share of the memory."""


class _Vault:
    """Keeps copies: on the GPU while that leaves the program most of it, and then on the host."""

    def __init__(self) -> None:
        self._latest: weakref.WeakValueDictionary[tuple[int, int], Memory] = weakref.WeakValueDictionary()
        self._held: dict[str, int] = {}

    def keep(self, memory: Memory) -> Memory:
        """A copy that never changes. Weights that many launches share are kept once."""
        place = memory.data_ptr(), len(memory)
        known = self._latest.get(place)
        if known is not None and known.device == memory.device and torch.equal(known, memory):
            return known
        device = str(memory.device if self._fits_on_device(memory) else "cpu")
        held = self._held.get(device, 0) + len(memory)
        if device == "cpu" and held > _HOST_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise NoRoomError
        self._latest[place] = kept = memory.to(device, copy=True)
        self._held[device] = held
        return kept

    def _fits_on_device(self, memory: Memory) -> bool:
        if not memory.is_cuda:
            return False
        free, total = torch.cuda.mem_get_info(memory.device)
        held = self._held.get(str(memory.device), 0) + len(memory)
        return bool(held < _DEVICE_SHARE * total and free - len(memory) > total / 2)


_vault = _Vault()


class _View:
    """Where a tensor lies in one of a launch's storages."""

    def __init__(self, storage: int, tensor: Any) -> None:
        self.storage, self.dtype = storage, tensor.dtype
        self._layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()

    def on(self, memories: Sequence[Memory]) -> Any:
        memory, (shape, strides, offset) = memories[self.storage], self._layout
        tensor = torch.empty(0, dtype=self.dtype, device=memory.device)
        return tensor.set_(memory.untyped_storage(), offset, shape, strides)


class Operands:
    """A launch's arguments as they were just before it. They hold none of the program's memory."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        places: dict[tuple[str, int], int] = {}
        self.kept: list[Memory] = []
        self.devices: list[Any] = []
        self.dtypes: list[Any] = []

        def view(tensor: Any) -> _View:
            storage = tensor.untyped_storage()
            place = str(tensor.device), storage.data_ptr()
            if place not in places:
                places[place] = len(places)
                self.kept.append(
                    _vault.keep(torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage))
                )
                self.devices.append(tensor.device)
                self.dtypes.append(tensor.dtype)
            return _View(places[place], tensor)

        self._arguments = _mapped((tuple(args), kwargs), torch.Tensor, view)

    def fresh(self, written: Sequence[int] | None = None) -> list[Memory]:
        """Memory to run on. Given the storages that are `written`, the others need no copy."""
        pairs = enumerate(zip(self.kept, self.devices, strict=True))
        return [kept.to(device, copy=written is None or place in written) for place, (kept, device) in pairs]

    def restore(self, memories: Sequence[Memory], written: Sequence[int]) -> None:
        for place in written:
            memories[place].copy_(self.kept[place])

    def arguments(self, memories: Sequence[Memory]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args, kwargs = _mapped(self._arguments, _View, lambda view: view.on(memories))
        return args, kwargs


def _mapped(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """`value` with each of its parts of one kind changed. A descriptor has its tensor as `base`."""
    if isinstance(value, kind):
        return change(value)
    if type(value) is dict:
        return {name: _mapped(item, kind, change) for name, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_mapped(item, kind, change) for item in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(_mapped(item, kind, change) for item in value)
    if isinstance(getattr(value, "base", None), kind):
        wrapper = copy.copy(value)
        vars(wrapper).update({name: _mapped(item, kind, change) for name, item in vars(value).items()})
        return wrapper
    return value


def input_epsilon(dtypes: Sequence[Any], *, uses_tf32: bool) -> float:
    """The coarsest rounding on the way. A kernel with 16-bit operands may round any sum to their type."""
    halves = [torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point and dtype.itemsize == 2]
    return max([*halves, _TF32_EPSILON if uses_tf32 else 0.0])


def difference(ours: Memory, theirs: Memory, before: Memory, dtype: Any, epsilon: float) -> str:
    """How two results in one storage differ beyond their rounding, in words; empty if they do not."""
    if torch.equal(ours, theirs):
        return ""
    whole = len(ours) // dtype.itemsize * dtype.itemsize
    dtype = dtype.to_real() if dtype.is_complex else dtype
    wide = torch.float64 if dtype.itemsize > 4 or not dtype.is_floating_point else torch.float32
    values = [memory[:whole].view(dtype) for memory in (ours, theirs, before.to(ours.device))]
    wrong, worst = 0, 0.0
    for chunks in zip(*(flat.split(_CHUNK) for flat in values), strict=True):
        a, b, old = (chunk.to(wide) for chunk in chunks)
        gaps = (a - b).abs()
        # A sum that cancels has the error of its terms, for which the other results stand in.
        results = b[(b != old) & b.isfinite()]
        typical = results.abs().mean() if len(results) else 0
        is_right = (a == b) | (a.isnan() & b.isnan())
        is_right |= (gaps <= _tolerance(dtype, epsilon, b.abs() + typical)) & b.isfinite()
        if count := int((~is_right).sum()):
            wrong, worst = (
                wrong + count,
                max(worst, float(gaps[~is_right].nan_to_num(math.inf, math.inf).max())),
            )
    return f"{wrong:,} of {len(values[0]):,} values differ, by up to {worst:.3g}" if wrong else ""


def _tolerance(dtype: Any, epsilon: float, scale: Any) -> Any:
    if not dtype.is_floating_point:  # a byte may be a float that was quantised
        return int(dtype in (torch.int8, torch.uint8) and epsilon > 0)
    own = torch.finfo(dtype).eps
    # A long sum in a wide type, taken in another order, may lose half its digits.
    return (
        max(_ROUNDINGS * epsilon, min(_ROUNDINGS * own, 0.25), math.sqrt(own) * (dtype.itemsize > 2)) * scale
    )
