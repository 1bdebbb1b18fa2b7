"""The driver is not trusted, so it runs in child processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mlgo.benches.process import Child, ProcessLostError
from mlgo.cores import usable_cores
from mlgo.errors import MlgoError
from mlgo.opencl.cache_folders import give_pocl_a_cache
from mlgo.timings.bench import DeviceLostError

_OPENING_S = 60


def start_child() -> Child:
    give_pocl_a_cache()  # here, so that all the children share it
    # Idle BLAS threads spin, which would take cores from a CPU device while it is timed.
    environment = {"OPENBLAS_NUM_THREADS": "1"}
    if usable_cores() == os.cpu_count():
        environment["POCL_AFFINITY"] = "1"  # or its threads often wake on one core, and a time doubles
    return Child("mlgo.benches.opencl.child", "the driver", environment)


class DriverProcess:
    """A child with a device open. One that is lost is replaced at the next call."""

    def __init__(self, device: str | None, threads: int | None) -> None:
        self._device, self._threads = device, threads
        self._child: Child | None = None
        self._killed = False

    def call(self, method: str, *arguments: object, timeout: float) -> Any:
        self.send(method, *arguments)
        return self.receive(timeout)

    @property
    def is_open(self) -> bool:
        return self._child is not None

    def send(self, method: str, *arguments: object) -> None:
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

    def close(self) -> None:
        if child := self._child:
            self._child = None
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
            child.call("open", self._device, self._threads, timeout=_OPENING_S)
        except (ProcessLostError, MlgoError) as error:
            raise DeviceLostError(f"cannot open the OpenCL device: {error}") from None
        return child
