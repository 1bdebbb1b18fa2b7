"""The one place where flags become a bench. Each kind is imported only if it is wanted."""

import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from mlgo.acl.advice import NO_STAND_IN
from mlgo.benches.base import TIMEOUTS, Bench, Timeouts
from mlgo.errors import MlgoError
from mlgo.options import BenchOptions

_WORKER_FLAGS = ("device", "acl", "ssh", "adb")


def open_bench(options: BenchOptions, *, timeouts: Timeouts = TIMEOUTS) -> Bench:
    """Open the bench that the flags name. `timeouts` apply to our kernels and to a bench file."""
    if options.replay:
        from mlgo.benches.replay import open_replay

        return open_replay(options.replay, options)
    if options.bench:
        from mlgo.benches.bench_file.bench import FileBench

        return FileBench(options.bench, options, timeouts)
    if options.acl:
        from mlgo.benches.acl.bench import open_acl_bench

        return open_acl_bench(options.acl, options)
    if options.reader == "acl":
        raise MlgoError(NO_STAND_IN)
    from mlgo.benches.opencl.bench import KernelBench

    return KernelBench(options, timeouts=timeouts)


def compile_agent(directory: str, output: Path) -> list[str]:
    """Compile the agent here, with $CXX. Returns the shared libraries of ACL's that it needs."""
    from mlgo.benches.acl.compiler import compile_to
    from mlgo.benches.acl.shell import Shell, transport

    with closing(Shell(transport(ssh=None, adb=None), directory)) as shell:
        libraries = compile_to(shell, str(output.absolute()))
    return [os.path.normpath(os.path.join(directory, library)) for library in libraries]


def local_devices(options: BenchOptions) -> list[str]:
    """The numbers of the OpenCL devices that `--device` selects; none if that flag was not given."""
    if not options.device:
        return []
    from mlgo.benches.opencl.bench import matching_devices

    return matching_devices(options.device)


class BenchOpener:
    """What a farm sends to its workers, so that each can open a bench of its own."""

    def __init__(self, options: BenchOptions) -> None:
        from mlgo.benches.bench_file.parcel import Parcel

        self._options = options
        # A table or a bench file travels whole, since a worker may not share this machine's files.
        self._table = open_bench(options) if options.replay else None
        self._parcel = Parcel(options.bench) if options.bench else None

    def open(self, **own_flags: Any) -> Bench:
        if self._parcel:
            return self._parcel.open(self._options)
        return self._table or open_bench(replace(self._options, **own_flags))

    def open_as_worker(self) -> Bench:
        """Open the device that the worker's environment names, which the client's flags cannot do."""
        variables = {flag: os.getenv(f"MLGO_{flag.upper()}") for flag in _WORKER_FLAGS}
        return self.open(**{flag: value for flag, value in variables.items() if value})
