"""What `fork` leaves of the runtime. A child has the driver's memory but not its threads, so a call hangs.

The work is done at the fork, and calls pay nothing: an object that holds a driver's handles gives
`on_fork` a method that puts its fast path out of use, and its slow path calls `claim_driver`.
"""

import os
import re
import sys
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, cast

from mlgo.errors import ForkError

# The OpenCL loader maps a driver when it is first asked for platforms.
_DRIVERS = rb"lib(pocl|nvidia-opencl|RusticlOpenCL|MesaOpenCL|intelocl|igdrcl|amdocl)|/dev/mali"

_claimed = False  # this process has used the driver
_inherited = False  # a process from which it was forked had
_handlers: weakref.WeakKeyDictionary[object, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def refuse_inherited_driver() -> None:
    if _inherited:
        raise ForkError(
            "this process was forked from one that had used OpenCL, and the driver would hang here. Start "
            'workers with multiprocessing.get_context("spawn"), or fork before OpenCL is first used.'
        )


def claim_driver() -> None:
    """Call before using the driver. It raises in a child that must not."""
    global _claimed
    refuse_inherited_driver()
    _claimed = True


def on_fork(method: Callable[[], None]) -> None:
    """Have `method` called in each forked child, for as long as its object lives. One for each object."""
    bound = cast(MethodType, method)
    _handlers[bound.__self__] = bound.__func__


def abandon(handles: object) -> None:
    """Keep a parent's objects from ever being freed in this child, since that would call the driver."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(handles))


def finalize(owner: object, clean_up: Callable[[], object]) -> Callable[[], object]:
    """Like `weakref.finalize`, but a forked child leaves its parent's processes and files alone."""
    parent = os.getpid()
    return weakref.finalize(owner, lambda: clean_up() if os.getpid() == parent else None)


def _application_used_driver() -> bool:
    """Whether a driver is mapped. Importing pyopencl alone does no harm."""
    if "pyopencl" not in sys.modules or not os.path.exists("/proc/self/maps"):
        return False
    with open("/proc/self/maps", "rb") as maps:
        return bool(re.search(_DRIVERS, maps.read()))


def _in_child() -> None:
    global _inherited
    _inherited = _inherited or _claimed or _application_used_driver()
    for owner, handler in list(_handlers.items()):
        handler(owner)


os.register_at_fork(after_in_child=_in_child)
