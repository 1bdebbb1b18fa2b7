"""Training for `tune`, in a process that loads scikit-learn while the device is still being timed.

That process has used no driver, so it can also fork to run the fits side by side.
"""

import math
import threading
from typing import Any

from mlgo.benches.worker import Child, ProcessLostError, serve
from mlgo.errors import MlgoError
from mlgo.host import usable_cores
from mlgo.store.records import Table
from mlgo.trees.entry import Entry

_FEWEST_CORES = 4  # with fewer, it would only take them from the builds


class Trainer:
    def __init__(self) -> None:
        self._child: Child | None = None
        self._lock = threading.Lock()  # on a farm, each setup has a thread
        if usable_cores() >= _FEWEST_CORES:
            self._child = Child(__name__, "training", {"OPENBLAS_NUM_THREADS": "1"})

    def train(self, table: Table, **options: Any) -> list[Entry]:
        """As `learn.training.train`."""
        if not self._child:
            from mlgo.learn.train import train

            return train(table, **options)
        try:
            with self._lock:
                entries: list[Entry] = self._child.call("train", table, options, timeout=math.inf)
        except ProcessLostError as error:
            raise MlgoError(f"{error}. The timings are stored, and `mlgo train` tries again") from None
        return entries

    def close(self) -> None:
        if self._child:
            self._child.close()


class _TrainingService:
    def __init__(self) -> None:
        from mlgo.learn.train import train

        self._train = train

    def train(self, table: Table, options: dict[str, Any]) -> list[Entry]:
        return self._train(table, fork=True, **options)


if __name__ == "__main__":
    serve(_TrainingService())
