"""The worker process in which a driver runs."""

import time
from contextlib import suppress


class Service:
    """The calls that a parent can make."""

    def matching_devices(self, wanted: str | None) -> object:
        from mlgo.opencl.discovery import matching_devices

        return matching_devices(wanted)

    def skipped_platforms(self) -> object:
        from mlgo.opencl.discovery import skipped_platforms

        return skipped_platforms()

    def open(self, wanted: str | None, threads: int | None) -> object:
        from mlgo.opencl.context import Context
        from mlgo.opencl.discovery import find_device
        from mlgo.opencl.timer import Timer

        timer = Timer(Context.on(find_device(wanted, threads)))
        self.build, self.time, self.device_for = timer.build, timer.time, timer.context.device_for
        self._context = timer.context
        return timer.context.device

    def load(self, binary: bytes) -> float:
        """The seconds that the driver takes over it."""
        import pyopencl as cl

        started = time.monotonic()
        with suppress(cl.Error):
            self._context.build(binary)
        return time.monotonic() - started
