"""A worker process, which is started again whenever it is lost."""

from contextlib import closing

import pytest

from mlgo.benches.worker import ProcessLostError, Worker
from mlgo.store.records import Fault

SERVICE = """
import os, time

class Service:
    def remember(self, word):
        self.word = word

    def recall(self):
        return os.getpid(), self.word

    def crash(self):
        os._exit(3)

    def hang(self):
        time.sleep(1000)
"""


@pytest.mark.parametrize(
    ("method", "timeout", "fault"), [("crash", 60, Fault.CRASH), ("hang", 0.1, Fault.TIMEOUT)]
)
def test_a_lost_worker_starts_again_and_is_set_up_again(tmp_path, monkeypatch, method, timeout, fault):
    (tmp_path / "remembering.py").write_text(SERVICE)
    monkeypatch.syspath_prepend(tmp_path)
    words = iter(["first", "second"])

    def on_start(worker):
        worker.call("remember", next(words), timeout=60)

    with closing(Worker("remembering", "the service", on_start=on_start)) as worker:
        pid, _ = worker.call("recall", timeout=60)
        assert worker.call("recall", timeout=60) == (pid, "first")
        with pytest.raises(ProcessLostError, match="the service") as lost:
            worker.call(method, timeout=timeout)
        assert (lost.value.failure.fault, worker.running) == (fault, False)
        new_pid, word = worker.call("recall", timeout=60)
    assert (new_pid != pid, word) == (True, "second")
