"""The child process in which a driver runs: `python -m mlgo.benches.opencl.child`."""

from mlgo.benches.process import serve


class Service:
    """The calls that a parent can make."""

    def matching_devices(self, wanted: str | None) -> object:
        from mlgo.opencl.driver.discovery import matching_devices

        return matching_devices(wanted)

    def skipped_platforms(self) -> object:
        from mlgo.opencl.driver.discovery import skipped_platforms

        return skipped_platforms()

    def open(self, wanted: str | None, threads: int | None) -> object:
        from mlgo.opencl.driver.context import Context
        from mlgo.opencl.driver.discovery import find_device
        from mlgo.opencl.timing.timer import Timer

        timer = Timer(Context.on(find_device(wanted, threads)))
        self.build, self.time, self.device_for = timer.build, timer.time, timer.context.device_for
        return timer.context.device


if __name__ == "__main__":
    serve(Service())
