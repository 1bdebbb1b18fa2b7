"""`mlgo.tune`: the command, for Python."""

import keyword
import logging
import operator
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

from mlgo.collect.progress import Listener, Summary
from mlgo.errors import warn
from mlgo.files import Kind, StrPath, require_outputs, together
from mlgo.gemm.problem import Problem
from mlgo.options import CODE, CollectOptions, Flag
from mlgo.outputs import output_at
from mlgo.report.page import write_report
from mlgo.report.verdict import plain_verdict
from mlgo.store.records import Cell, Timing, Usage
from mlgo.store.setup import Setup
from mlgo.store.store import Store
from mlgo.tables.shapes import format_shapes
from mlgo.trees.entry import Entry
from mlgo.trees.model import write_model
from mlgo.workflows import tune as command
from mlgo.workflows.tuning import SetupResult, train_and_race

if TYPE_CHECKING:
    import pandas as pd

Source = StrPath | Problem


class Tuning:
    """What `mlgo.tune` found. `verdicts` is the list that `mlgo tune --json` prints."""

    def __init__(self, options: CollectOptions, results: list[SetupResult], entries: list[Entry]) -> None:
        self._options, self._results, self._store = options, results, options.store.absolute()
        self._entries = entries
        self.verdicts: list[dict[str, Any]] = [plain_verdict(*pair) for pair in command.verdicts_of(results)]
        if stopped := results[0].stopped:
            warn(str(stopped))
        with Store(self._store) as store:
            setups = {result.summary.setup_id: result.summary.setup for result in results}
            self._rows = [
                _row(cell, setup) for number, setup in setups.items() for cell in store.cells(number)
            ]

    @cached_property
    def timings(self) -> "pd.DataFrame":
        """A row for each stored cell, as `mlgo dump` has them. A failure has no time, and its `status`."""
        import pandas as pd

        return pd.DataFrame(self._rows).astype({"time_us": float})

    def export(self, path: StrPath, *, name: str | None = None) -> None:
        """Write code (.py or .h), the model (.json), the report (.html), or else a .mlgo file.

        `name` is that of the function in code.
        """
        path, entries = Path(path), self._entries
        if path.suffix.lower() == ".json":
            write_model(path, entries)
        elif path.suffix.lower() == ".html":
            output = None if name is None else output_at(CODE, name)
            with Store(self._store) as store:
                write_report(path, store, self._results[0].summary.setup_id, entries, output=output)
        else:
            output = command.checked_output(self._options, path, name)
            with together():
                command.export(output, entries, self._results, _Logger())
                command.export_work_groups(output, self._results)


def tune(
    *sources: Source | Iterable[Source],
    output: StrPath | None = None,
    name: str | None = None,
    fresh: bool = False,
    **flags: Any,
) -> Tuning:
    """Collect, train and race, as `mlgo tune` does. Its flags are keywords: `bench="kernels.py", budget=60`.

    A source is a suite's name, a file or a `Problem`, or a list of those. Only the store is written, unless
    there is an `output`, which is added to unless `fresh`.

    Remarks go to the logger `mlgo`, and what went wrong is an `MlgoWarning`.
    """
    with tempfile.TemporaryDirectory() as folder:
        options = _collect_options(_as_files(list(_flattened(sources)), Path(folder)), flags)
        if output is not None:
            tuned = command.tune(options, Path(output), _Logger(), name=name, fresh=fresh)
            return Tuning(options, tuned.results, tuned.entries)
        if name is not None:
            raise TypeError("`name` names the function in `output`: give both, or give it to `export`")
        require_outputs((options.store, Kind.STORE))
        results = train_and_race(options, None, [], _Logger(), fresh=fresh)
        decided = [decision.entry for result in results for decision in result.decisions]
        return Tuning(options, results, list({(x.setup, x.dtype): x for x in decided}.values()))


class _Logger(Listener):
    def say(self, remark: str) -> None:
        logging.getLogger("mlgo").info("%s", remark)

    def detail(self, remark: str) -> None:
        self.say(remark)

    def warn(self, warning: str) -> None:
        warn(warning)

    def collected(self, summary: Summary) -> None:
        for warning in summary.warnings():
            warn(warning)


def _flattened(sources: Iterable[Source | Iterable[Source]]) -> Iterator[Source]:
    for source in sources:
        if isinstance(source, str | os.PathLike | Problem):
            yield source
        elif not isinstance(source, Iterable):
            raise TypeError(f"{source!r:.60} is no source: give a suite, a file or an mlgo.Problem(m, n, k)")
        elif found := list(_flattened(source)):
            yield from found
        else:
            raise ValueError("a list of sources is empty: name some, or leave it out to tune `general`")


def _as_files(sources: Sequence[Source], folder: Path) -> list[str]:
    """The sources as names. The problems among them go into a shape CSV."""
    files = [os.fspath(source) for source in sources if not isinstance(source, Problem)]
    if problems := Counter(source for source in sources if isinstance(source, Problem)):
        usage = {problem: Usage(count) for problem, count in problems.items()}
        (path := folder / "the problems given").write_text(format_shapes(usage), encoding="utf-8")
        files.append(str(path))
    return files


def _row(cell: Cell, setup: Setup) -> dict[str, object]:
    result = cell.result
    time_us, status = (result.time_us, "ok") if isinstance(result, Timing) else (None, str(result.fault))
    row = {"candidate": cell.candidate, "time_us": time_us, "status": status, "device": setup.device}
    return {**({"kernel": setup.kernel} if setup.kernel else {}), **cell.problem.to_plain(), **row}


def _collect_options(sources: Sequence[str], keywords: Mapping[str, object]) -> CollectOptions:
    """Flags from keywords, with the command line's checks.

    `--max-measurements` is `max_measurements`, and `--for` is `for_`. None leaves a flag out.
    """
    flags = {}
    for field in fields(CollectOptions):
        kind, flag = get_args(field.type)
        if flag.spelling.startswith("--"):
            word = flag.spelling.split()[0].removeprefix("--").replace("-", "_")
            flags[word + "_" * keyword.iskeyword(word)] = field.name, kind, flag
    values: dict[str, Any] = {}
    for word, value in keywords.items():
        if word not in flags:
            raise TypeError(f"there is no keyword {word!r}: use one of {', '.join(sorted(flags))}")
        name, kind, flag = flags[word]
        try:
            values |= {} if value is None else {name: _converted(value, kind, flag)}
        except (TypeError, ValueError) as error:
            raise type(error)(f"{word}={value!r:.60}: {error}") from None
    return CollectOptions(sources=sources, **values)


def _converted(value: Any, kind: Any, flag: Flag) -> object:
    if kind == Sequence[str]:
        return _repeated(value)
    kind = get_args(kind)[0] if type(None) in get_args(kind) else kind
    if flag.parse:
        return flag.parse(value if isinstance(value, str) else f"{float(value):f}")
    if get_origin(kind) is Literal and value not in get_args(kind):
        raise ValueError(f"use one of {', '.join(get_args(kind))}")
    if kind is int and flag.least is not None and operator.index(value) < flag.least:
        raise ValueError(f"the least is {flag.least}")
    return kind(value) if kind in (Path, str, int, bool) else value


def _repeated(value: Any) -> list[str]:
    """One text or several. A dict is for `dim`: `{"seq": [32, 64]}` is `seq=32,64`."""
    if isinstance(value, Mapping):
        return [f"{name}={','.join(_repeated(sizes))}" for name, sizes in value.items()]
    return list(map(str, value)) if isinstance(value, list | tuple | range | set) else [str(value)]
