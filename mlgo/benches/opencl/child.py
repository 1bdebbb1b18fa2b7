"""The child process in which a driver runs: `python -m mlgo.benches.opencl.child`. See process.py."""

import os
import pickle
import queue
import sys
import threading
import traceback
from typing import Any

from mlgo.errors import MlgoError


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


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # drivers print, and must not do so into the replies
    calls: queue.SimpleQueue[tuple[str, tuple[Any, ...]]] = queue.SimpleQueue()

    def listen() -> None:
        """End with the parent, even while a kernel hangs, and without the driver's own exit code."""
        try:
            while True:
                calls.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    service = Service()
    while True:
        method, arguments = calls.get()
        try:
            reply = pickle.dumps(getattr(service, method)(*arguments))
        except Exception as error:  # the parent would take an exit for the driver's crash, and blame the cell
            reply = pickle.dumps(error if isinstance(error, MlgoError) else _explained(error))
        replies.write(reply)
        replies.flush()


def _explained(error: Exception) -> MlgoError:
    """The error itself may not survive pickling."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{frame.filename}:{frame.lineno}"
    return MlgoError(f"{type(error).__name__} in the process that runs the driver, at {place}: {error}")


if __name__ == "__main__":
    main()
