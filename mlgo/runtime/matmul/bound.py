"""A product that is configured once, and then only enqueued."""

import threading
from collections.abc import Callable, Sequence

from pyopencl.array import Array

from mlgo.errors import MlgoError
from mlgo.runtime import forks


class Bound:
    """What `Predictor.bind` returns. Each call enqueues the product of what the operands then hold.

    It makes no event, so follow it with work on the same queue, `out.get()` or `queue.finish()`.
    """

    def __init__(
        self, steps: Sequence[Callable[[], int]], lock: threading.Lock, out: Array, keep: object
    ) -> None:
        """Each step returns the driver's status. `keep` is all that they need alive."""
        self.out = out
        self._steps, self._lock, self._keep = tuple(steps), lock, keep
        forks.on_fork(self._forked)

    def __call__(self) -> Array:
        with self._lock:
            for step in self._steps:
                if status := step():
                    raise MlgoError(f"the driver refused a bound product, with OpenCL error {status}")
        return self.out

    def release(self) -> None:
        with self._lock:
            self._steps, self._keep = (_refuse,), None

    def _forked(self) -> None:
        forks.abandon((self._steps, self._keep, self.out))
        self._steps, self._lock = (_refuse,), threading.Lock()


def _refuse() -> int:
    forks.refuse_inherited_driver()
    raise MlgoError("this product went with the Predictor that bound it, which is closed")
