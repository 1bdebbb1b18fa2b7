"""Stands in for Triton's tuning while the program runs, and then stays behind to time what mlgo asks for.

On each new key, the launch is copied, and its configs are compiled and checked. The program goes on with one
that is right. When its own threads have ended, or mlgo says `stop`, it reports its launches. Each message is
a line of JSON.
"""

import json
import os
import select
import signal
import socket
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import picks

if TYPE_CHECKING:
    from .launch import Launch

_MOST_LAUNCHES = 20_000  # that a process keeps
_TICK_S = 0.05
_MOST_CHARACTERS = 2000  # of an error


@dataclass
class _Captured:
    kernel: Any
    key: tuple[Any, ...]
    facts: dict[str, Any]  # for mlgo
    launch: "Launch | None"


class _Process:
    """What this process has launched, and its link to mlgo."""

    def __init__(self) -> None:
        self.captured: list[_Captured] = []
        self.calls = Counter[tuple[int, tuple[Any, ...]]]()
        self.versions: dict[int, str] = {}
        self.may_go_on = threading.Event()
        self.may_go_on.set()
        self.capturing = threading.RLock()
        self._link: socket.socket | None = None

    def connect(self) -> None:
        if not self._link:
            self._link = socket.socket(socket.AF_UNIX)
            self._link.connect(os.environ[picks.TUNING])
            # Python waits for this thread before it runs any exit handler, in multiprocessing's children too.
            threading.Thread(target=self._serve, args=(self._link,), name="mlgo", daemon=False).start()
            with suppress(ValueError):  # only the main thread may set a handler
                if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:  # which is how a pool ends its workers
                    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    def forget(self) -> None:
        """In a forked child, which has the parent's socket but not its thread."""
        if self._link:
            self._link.close()
        _Process.__init__(self)

    def _serve(self, link: socket.socket) -> None:
        with link, link.makefile("r") as requests:
            while _is_running() and not select.select([link], [], [], _TICK_S)[0]:
                pass
            self.may_go_on.clear()
            try:
                with self.capturing:
                    captured = list(self.captured)
                    counted = [x.facts | {"count": self.calls[id(x.kernel), x.key]} for x in captured]
                    _send(link, {"pid": os.getpid(), "launches": counted})
                    for request in map(json.loads, requests):
                        if request == "go":
                            self.may_go_on.set()
                            return
                        for answer in _timings(captured, request) if request != "stop" else ():
                            _send(link, answer)
            except OSError:
                pass
        os._exit(1)  # mlgo has gone, and a launcher may have put this process out of its reach


_process = _Process()


def install(autotuner: Any) -> None:
    os.register_at_fork(after_in_child=_process.forget)
    picks.after_each_autotuner(autotuner, _adopt)


def _adopt(kernel: Any) -> None:
    own_prune, current = kernel.prune_configs, threading.local()

    def run(*args: Any, **kwargs: Any) -> Any:
        _process.may_go_on.wait()
        current.key = picks.cache_key(kernel, args, kwargs)
        _process.calls[id(kernel), current.key] += 1
        return type(kernel).run(kernel, *args, **kwargs)

    def prune(kwargs: dict[str, Any]) -> Sequence[Any]:
        if id(kernel) not in _process.versions:  # before a pruner can change the configs
            _process.versions[id(kernel)] = picks.version_of(kernel)
        configs = list(own_prune(kwargs))
        if kwargs.get("warmup") is not False or not configs:  # `warmup` launches nothing
            return configs
        with _process.capturing:
            return _capture(kernel, getattr(current, "key", ()), configs, kwargs)

    if len(kernel.configs) > 1:
        kernel.run = run
        picks.skip_lone_configs(kernel, prune)


def _capture(
    kernel: Any, key: tuple[Any, ...], configs: Sequence[Any], kwargs: dict[str, Any]
) -> Sequence[Any]:
    """Note a launch, and give the configs with which the program may go on."""
    _process.connect()
    given, function = {**kernel.nargs, **kwargs}, kernel.base_fn
    facts: dict[str, Any] = {
        "kernel": f"{Path(function.__code__.co_filename).stem}.{function.__name__}",
        "version": _process.versions[id(kernel)],
        "gpu": picks.gpu_name(),
        "keys": {name: picks.plain(given.get(name)) for name in picks.key_names(kernel)},
        "dtype": picks.dtype_of(kernel.arg_names, given),
        "listed": [picks.fields_of(config) for config in kernel.configs],
        "configs": [picks.fields_of(config) for config in configs],
    }
    launch = _checked_launch(kernel, configs, kwargs)
    if isinstance(launch, str):
        _process.captured.append(_Captured(kernel, key, facts | {"obstacle": launch}, None))
        return configs  # which Triton tunes by itself
    from .launch import CANNOT_RUN

    errors = {index: error for index, error in launch.errors.items() if not isinstance(error, CANNOT_RUN)}
    facts |= {
        "cannot_run": [index for index in launch.errors if index not in errors],
        "errors": {index: _in_words(error) for index, error in errors.items()},
        "wrong": launch.wrong,
    }
    _process.captured.append(_Captured(kernel, key, facts, launch))
    working = (
        x for index, x in enumerate(configs) if index not in launch.errors and index not in launch.wrong
    )
    chosen = next(working, configs[0])  # if none works, the program meets the first one's error
    return [chosen, chosen] if len(configs) > 1 else [chosen]


def _checked_launch(kernel: Any, configs: Sequence[Any], kwargs: dict[str, Any]) -> "Launch | str":
    """The launch, or else why it cannot be kept."""
    torch, args = sys.modules.get("torch"), tuple(kernel.nargs.values())
    operands = [
        getattr(value, "base", value) for value in (*args, *kwargs.values()) if hasattr(value, "data_ptr")
    ]
    if not torch or not all(
        isinstance(x, torch.Tensor) and x.device.type in ("cpu", "cuda") for x in operands
    ):
        return "its operands are not PyTorch's tensors on a GPU or the CPU, so they cannot be copied"
    if len(_process.captured) >= _MOST_LAUNCHES:
        return f"the program has passed the limit of {_MOST_LAUNCHES:,} keys"
    if any(x.is_cuda for x in operands) and torch.cuda.is_current_stream_capturing():
        return "it was first launched while a CUDA graph was being captured"
    from .launch import Launch
    from .operands import NoRoomError

    try:
        with torch.inference_mode(False), torch.no_grad():
            launch = Launch(kernel, configs, args, kwargs)
            launch.check()
    except (NoRoomError, torch.cuda.OutOfMemoryError):
        return "there is no memory left for a copy of its operands"
    return launch


def _is_running() -> bool:
    """Whether the program has a thread of its own that Python would wait for."""
    others = (thread for thread in threading.enumerate() if thread is not threading.current_thread())
    return any(thread.is_alive() and not thread.daemon for thread in others)


def _timings(captured: Sequence[_Captured], heat: Any) -> Iterator[dict[str, Any]]:
    """The time of each config of a heat, or its error."""
    number, indices = heat
    launch, memories = captured[number].launch, None
    assert launch
    for index in indices:
        try:
            memories = memories or launch.memories()
            yield {"time_us": launch.time_us(index, memories)}
        except Exception as error:
            yield {"error": _in_words(error)}


def _in_words(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:_MOST_CHARACTERS]


def _send(link: socket.socket, message: object) -> None:
    link.sendall(json.dumps(message).encode() + b"\n")
