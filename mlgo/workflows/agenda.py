"""Which networks a run takes up on one device: those that the user names, and those of the incumbent."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mlgo.benches.base import Bench, Description
from mlgo.collect.progress import Listener
from mlgo.errors import MlgoError
from mlgo.gemm.config import Candidate
from mlgo.gemm.problem import Problem, keys_of
from mlgo.options import CollectOptions, ShapeOptions
from mlgo.outputs import DotMlgoFile, Output
from mlgo.shapes.workload import for_another_gpu
from mlgo.store.records import Usage
from mlgo.store.setup import BENCH_FILE, OUR_KERNELS, Setup
from mlgo.store.store import Store
from mlgo.store.workload import Workload, each_by_type, names_of, problems_of, with_network
from mlgo.tables.dtypes import parse_dtype
from mlgo.trees.entry import Entry, Facts
from mlgo.workflows.incumbent import START_ANEW
from mlgo.workflows.measuring import named_workloads

_EARLIER = "the shapes tuned earlier"  # the one network of trees that remember none


@dataclass(frozen=True, slots=True)
class Agenda:
    """What one run of `tune` does on one device."""

    entries: dict[str, Entry]  # the incumbent's for this device, by data type
    networks: list[Workload]  # all that the file will remember for it
    tuned: list[Workload]  # those that are timed in this run
    is_upgrade: bool = False  # the incumbent was tuned with another driver, or other kernels

    @property
    def incumbents(self) -> dict[Problem, Candidate]:
        """The incumbent's choices, on the problems that are timed."""
        known = (p for p in problems_of(self.tuned) if p.dtype in self.entries)
        return {p: Candidate(label) for p in known if (label := self.entries[p.dtype].choose(p))}


def agenda_for(
    bench: Bench, options: CollectOptions, output: Output | None, entries: Sequence[Entry], listener: Listener
) -> Agenda:
    description = bench.describe()
    setup = description.setup
    if output and any(bool(entry.kernel) != bool(setup.kernel) for entry in entries):
        held = "no picks for Triton" if setup.kernel else "picks for Triton, whose program --triton names"
        raise MlgoError(f"cannot add to {output.path}: it has {held}. Otherwise, {START_ANEW}")
    if setup.kernel:  # the file's other kernels, and its other versions of this one, have no part in it
        entries = [entry for entry in entries if entry.setup == setup]
    own = {entry.dtype: entry for entry in entries if entry.ip in (setup.ip, "")}
    if output:
        _require_room(output, entries, description, options)
    named = []
    if options.sources or options.triton or not description.on_device or not entries:
        named = each_by_type(named_workloads(options, bench, listener))
    keys_of([*problems_of(named), *(problem for entry in own.values() for problem in entry.problems[:1])])
    entries = with_networks(entries, named, options.store)
    tuned = (
        named
        or file_networks(entries, setup.ip, options)
        or each_by_type(named_workloads(options, bench, listener))
    )
    networks = [x for entry in entries if entry.ip in (setup.ip, "") for x in entry.networks]
    for place, network in enumerate(tuned):
        networks, tuned[place] = with_network(networks, network)
    is_upgrade = bool(output and say_what_changed(list(own.values()), setup, output.path, listener))
    if is_upgrade or any(_has_other_rules(entry, bench) for entry in own.values()):
        tuned = networks
    if output and entries and not setup.kernel:
        listener.say(f"Adding to {output.path}: tuning {names_of(tuned)}.")
    return Agenda(own, networks, [network for network in networks if network in tuned], is_upgrade)


def file_networks(entries: Sequence[Entry], ip: str, options: ShapeOptions) -> list[Workload]:
    """The networks of a device, of the types that the flags allow. A new device takes those of the others."""
    dtypes = set(map(parse_dtype, options.dtypes))
    own = [entry for entry in entries if entry.ip in (ip, "")]
    networks: list[Workload] = []
    for entry in own or entries:
        if not dtypes or entry.dtype in dtypes:
            for network in entry.networks if own else (for_another_gpu(x, ip) for x in entry.networks):
                if network.problems:
                    networks, _ = with_network(networks, network)
    return networks


def with_networks(entries: Sequence[Entry], named: Sequence[Workload], store: Path) -> list[Entry]:
    """Give the entries that remember no network one, of their own problems that are not among `named`."""
    return [replace(entry, networks=entry.networks or _earlier(entry, named, store)) for entry in entries]


def say_what_changed(entries: Sequence[Facts], setup: Setup, path: Path, listener: Listener) -> bool:
    """Say how a device has changed since its entries were tuned, and whether it has."""
    changes = dict.fromkeys(setup.news_since(e.setup) for e in entries if e.setup and e.setup != setup)
    for change in changes:
        listener.say(f"Since {path} was tuned, {change}.")
    return bool(changes)


def unlisted(entry: Entry, bench: Bench) -> set[str]:
    """The candidates of an entry that have since been taken off the bench."""
    if not (bench.describe().is_users and entry.problems):
        return set()
    (inspection,) = bench.inspect({entry.problems[0]: ()}).values()
    return set(entry.candidates) - set(inspection.offer.levels["exhaustive"])


def _has_other_rules(entry: Entry, bench: Bench) -> bool:
    """Whether the bench's list of candidates, or where they may run, has changed since the entry was made."""
    return bool(bench.describe().is_users and entry.problems) and bench.rules(entry.problems) != entry.rules


def _earlier(entry: Entry, named: Sequence[Workload], store: Path) -> tuple[Workload, ...]:
    """Of an entry's problems, those that a user asked for if the store knows that, and otherwise all."""
    usage: dict[Problem, Usage] = {}
    if entry.setup and store.exists():
        with Store(store) as opened:
            if (number := opened.find(entry.setup)) is not None:
                usage = opened.table(number, entry.problems).usage
    problems = usage or dict.fromkeys(entry.problems, Usage())
    covered = set(problems_of(named))
    rest = {problem: use for problem, use in problems.items() if problem not in covered}
    return tuple(Workload(_EARLIER, rest).by_type())


def _require_room(
    output: Output, entries: Sequence[Entry], description: Description, options: CollectOptions
) -> None:
    """Raise if this device's trees could only enter the file by driving out others."""
    setup = description.setup
    for entry in entries:
        benches = {setup.bench, entry.setup and entry.setup.bench}
        differs = entry.reader != (options.reader or setup.reader) or benches == {BENCH_FILE, OUR_KERNELS}
        if differs and entry.ip in (setup.ip, ""):
            raise MlgoError(
                f"cannot add to {output.path}: its trees are for other kernels. Instead, {START_ANEW}"
            )
        if entry.keys.names != description.keys:
            raise MlgoError(
                f"cannot add to {output.path}: its keys are {entry.keys}, and not "
                f"{','.join(description.keys)}. Instead, {START_ANEW}"
            )
    is_new = entries and all(entry.ip not in (setup.ip, "") for entry in entries)
    if is_new and not isinstance(output, DotMlgoFile) and not options.scheduler:
        raise MlgoError(
            f"cannot add to {output.path}: code is for one device, and this is for {entries[0].ip}, not "
            f"{setup.ip or setup.device}. Instead, {START_ANEW}"
        )
