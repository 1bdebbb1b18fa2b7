"""`mlgo compare OLD NEW`: the layers for which two files of trees choose differently."""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from mlgo.collect.progress import SILENT, Listener
from mlgo.errors import MlgoError
from mlgo.gemm.ip import ACL_IPS
from mlgo.gemm.keys import SIZES
from mlgo.gemm.problem import Problem, keys_of
from mlgo.options import ShapeOptions
from mlgo.shapes.suites import GENERAL
from mlgo.shapes.workload import load_workloads
from mlgo.store.records import Usage
from mlgo.store.workload import Workload, each_by_type
from mlgo.tables.dtypes import parse_dtype
from mlgo.trees.entry import Entry
from mlgo.trees.load import Chooser
from mlgo.workflows.agenda import file_networks
from mlgo.workflows.incumbent import trees_at


@dataclass(frozen=True, slots=True)
class Difference:
    problem: Problem
    usage: Usage
    old: str | None  # None where the file has no answer
    new: str | None


@dataclass(frozen=True, slots=True)
class NetworkDifferences:
    ip: str
    network: Workload
    differences: list[Difference]


def compare(
    old: Path, new: Path, options: ShapeOptions, listener: Listener = SILENT
) -> list[NetworkDifferences]:
    """The differences on each device, network and data type. With no SOURCE, those are the files' own."""
    (old_file, old_entries), (new_file, new_entries) = trees_at(old), trees_at(new)
    files, entries = (old_file, new_file), old_entries + new_entries
    for warning in (warning for file in files for warning in file.warnings):
        listener.warn(warning)
    ips = sorted({ip for file in files for ip in file.ips if ip}) or [""]
    if options.ip and options.ip not in ips:
        raise MlgoError(f"--ip {options.ip}: the files have trees only for {', '.join(ips) or 'a table'}")
    found = []
    kernels = dict.fromkeys(entry.kernel for entry in entries) or [""]
    for ip, kernel in product([options.ip] if options.ip else ips, kernels):
        own = [entry for entry in entries if entry.kernel == kernel]
        keys_of(problem for entry in own for problem in entry.problems[:1])
        # A table's trees name no device, and so serve any.
        sides = [
            {
                c.dtype: c
                for c in file.choosers
                if c.ip in (ip, "") and (c.facts.kernel if c.facts else "") == kernel
            }
            for file in files
        ]
        for network in _networks(ip, [c for side in sides for c in side.values()], own, options):
            before, after = (side.get(network.dtype) for side in sides)
            rows = (
                Difference(problem, usage, _choice(before, problem), _choice(after, problem))
                for problem, usage in network.problems.items()
            )
            found.append(NetworkDifferences(ip, network, [row for row in rows if row.old != row.new]))
    return found


def _choice(chooser: Chooser | None, problem: Problem) -> str | None:
    return chooser.choose(problem) if chooser else None


def _networks(
    ip: str, choosers: list[Chooser], entries: list[Entry], options: ShapeOptions
) -> list[Workload]:
    """The sources. With none: for each type, the models' networks or problems, or else `general`."""
    is_for_acl = any(c.facts.reader == "acl" if c.facts else ip in ACL_IPS for c in choosers)
    options = replace(options, ip=ip, reader=options.reader or ("acl" if is_for_acl else "mlgo"))
    if options.sources:
        return each_by_type(load_workloads(options, entries[0].keys.names if entries else SIZES))
    networks = []
    for dtype in dict.fromkeys(map(parse_dtype, options.dtypes or [chooser.dtype for chooser in choosers])):
        own = [entry for entry in entries if entry.ip in (ip, "") and entry.dtype == dtype]
        if remembered := file_networks(own, ip, options):
            networks += remembered
        elif trained_on := {problem: Usage() for entry in own for problem in entry.problems}:
            networks.append(Workload("the shapes in training", trained_on))
        else:
            networks += load_workloads(replace(options, sources=[GENERAL], dtypes=[dtype]))
    return networks
