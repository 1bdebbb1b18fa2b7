"""The driver is not trusted, so it runs in child processes."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from mlgo.benches.process import Child, ProcessLostError
from mlgo.cores import usable_cores
from mlgo.errors import MlgoError
from mlgo.opencl.cache_folders import give_pocl_a_cache
from mlgo.timings.bench import DeviceLostError

Lock = AbstractContextManager[object]

_OPENING_S = 60
_NO_LOCK = nullcontext()


def start_child() -> Child:
    give_pocl_a_cache()  # here, so that all the children share it
    # Idle BLAS threads spin, which would take cores from a CPU device while it is timed.
    environment = {"OPENBLAS_NUM_THREADS": "1"}
    if usable_cores() == os.cpu_count():
        environment["POCL_AFFINITY"] = "1"  # or its threads often wake on one core, and a time doubles
    return Child("mlgo.benches.opencl.child", "the driver", environment)


class DriverProcess:
    """A child with a device open. One that is lost is replaced at the next call."""

    def __init__(self, device: str | None, threads: int | None, opening: Lock = _NO_LOCK) -> None:
        """`opening` is held while the device is opened."""
        self._device, self._threads, self._opening = device, threads, opening
        self._child: Child | None = None
        self._killed = self._retired = False

    def call(self, method: str, *arguments: object, timeout: float) -> Any:
        self.send(method, *arguments)
        return self.receive(timeout)

    @property
    def is_open(self) -> bool:
        return self._child is not None

    def send(self, method: str, *arguments: object) -> None:
        if self._retired:
            self.close()
        with self._closed_on_error():
            (self._child or self._open()).send(method, *arguments)

    def receive(self, timeout: float) -> Any:
        assert self._child
        with self._closed_on_error():
            return self._child.receive(timeout)

    def kill(self) -> None:
        """For good, and from any thread."""
        self._killed = True
        if child := self._child:
            child.kill()

    def retire(self) -> None:
        """Start to end the child, and do not wait for that."""
        if self._child and not self._retired:
            self._retired = True
            self._child.kill()

    def close(self) -> None:
        if child := self._child:
            self._child, self._retired = None, False
            child.close()

    @contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()  # its reply, if one came now, would be taken for the next call's
            raise

    def _open(self) -> Child:
        self._child = child = start_child()
        if self._killed:
            child.kill()
        try:
            child.call("skipped_platforms", timeout=_OPENING_S)  # which loads the driver
            with self._opening:
                child.call("open", self._device, self._threads, timeout=_OPENING_S)
        except (ProcessLostError, MlgoError) as error:
            raise DeviceLostError(f"cannot open the OpenCL device: {error}") from None
        return child
