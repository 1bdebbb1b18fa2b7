"""Our end of the agent: starts it, asks it, and starts it again after a crash, a hang or too much growth."""

import json
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mlgo.benches.acl.agent import compiler
from mlgo.benches.acl.device import cache_folder, cores
from mlgo.benches.acl.shell import GRACE_S, LINK_DROPPED, LINK_TRIES, LinkDroppedError, Reply, Shell
from mlgo.errors import MlgoError
from mlgo.gemm.ip import version_in
from mlgo.timings.bench import DeviceLostError
from mlgo.timings.records import Failure, Fault

Answer = dict[str, Any]

_START_S = 60
_MOST_GROWTH = 1 << 30  # bytes, or a quarter of the device's memory; a driver keeps much of what it takes
_BYTES_PER_BUILDER = 1 << 29  # of the device's memory
_ALARM = 128 + 14  # the exit status of an agent that ran past a request's limit
_NO_START = {
    3: "ACL finds no libOpenCL.so or libmali.so on the device. Install the GPU's driver, and the link by "
    "that name (apt install ocl-icd-opencl-dev)",
    4: "OpenCL has no device there. Install the GPU's driver, name it in /etc/OpenCL/vendors, and check that "
    "you may open /dev/mali0",
}


@dataclass(frozen=True, slots=True)
class Greeting:
    release: str
    device: str
    driver: str
    looked_up: str  # the ip that ACL gives the device
    target: str  # and the one that it now assumes
    cpu: bool
    half: bool
    images: bool


class Agent:
    def __init__(self, shell: Shell, path: str, target: str | None, memory: int | None) -> None:
        self._shell = shell
        self.builders = max(int(min(cores(shell), (memory or math.inf) / _BYTES_PER_BUILDER)), 1)
        self._command = [
            path,
            f"{cache_folder(shell)}/programs",
            str(self.builders),
            target.upper() if target else "-",
        ]
        self._most_growth = min(_MOST_GROWTH, (memory or math.inf) / 4)
        self._running, self._memory_at_start = False, 0.0
        self.greeting = self._start()

    def ask(
        self, verb: str, fields: Mapping[str, object], limit_s: float, deadline: float
    ) -> Answer | Failure | None:
        """None if the deadline came first."""
        for _ in range(LINK_TRIES):
            try:
                return self._ask_once(verb, fields, limit_s, deadline)
            except LinkDroppedError:
                self._running = False
        return LINK_DROPPED

    def _ask_once(
        self, verb: str, fields: Mapping[str, object], limit_s: float, deadline: float
    ) -> Answer | Failure | None:
        if time.monotonic() >= deadline or not self._shell.connected(deadline):
            return None
        if not self._running:
            self._restart()
        allowed_s = math.ceil(min(limit_s, max(deadline - time.monotonic(), 0) + GRACE_S))
        words = " ".join(f"{key}={value}" for key, value in fields.items())
        reply = self._shell.tell(f"# {verb} limit_s={allowed_s} {words}", allowed_s)
        if not reply.result:
            self._running = False
            if reply.status != _ALARM:
                return Failure(Fault.CRASH, reply.ending)
            return Failure(Fault.TIMEOUT, f"killed after {allowed_s} s") if allowed_s >= limit_s else None
        answer: Answer = json.loads(reply.result)
        # After an error from the driver, nothing is known of its state or of ACL's.
        if answer.get("fault") == Fault.RUN or answer["memory"] - self._memory_at_start > self._most_growth:
            self._running = False
            self._shell.tell("# quit", _START_S)
        return Failure(Fault(answer["fault"]), answer["detail"].strip()) if "fault" in answer else answer

    def _restart(self) -> None:
        try:
            self._start()
        except LinkDroppedError:
            raise
        except MlgoError as error:
            raise DeviceLostError(str(error)) from None

    def _start(self) -> Greeting:
        reply = self._shell.start(self._command, _START_S)
        if not reply.result:
            raise MlgoError(_NO_START.get(reply.status) or _foreign(self._command[0], reply))
        said: Answer = json.loads(reply.result)
        if said.get("version") != compiler.version():
            raise MlgoError(
                f"{self._command[0]} in {self._shell.directory} is of another version of mlgo: make it again "
                "with `mlgo agent`, and copy it there"
            )
        self._running, self._memory_at_start = True, said["memory"]
        return Greeting(
            release=version_in(said["build"]),
            device=said["device"].strip(),
            driver=said["driver"],
            looked_up=said["looked_up"],
            target=said["target"],
            cpu=bool(said["cpu"]),
            half=bool(said["half"]),
            images=bool(said["images"]),
        )


def _foreign(path: str, reply: Reply) -> str:
    return (
        f"{path} does not start on the device ({reply.ending}). It must be executable, made by this mlgo's "
        "`mlgo agent` for the device's processor, and have ACL's libraries beside it"
    )
