"""The child process in which a driver runs: `python -m mlgo.benches.opencl.child`. See process.py."""

import os
import pickle
import queue
import sys
import threading
from typing import Any

from mlgo.errors import MlgoError


class Service:
    """The calls that a parent can make."""

    def matching_devices(self, wanted: str | None) -> object:
        from mlgo.opencl.driver.discovery import matching_devices

        return matching_devices(wanted)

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
            reply = getattr(service, method)(*arguments)
        except MlgoError as error:
            reply = error
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
