"""The files that trees are exported to: DotMLGO, Python or C. Each owns its paths, checks and advice."""

import re
import shlex
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from keyword import iskeyword
from pathlib import Path
from textwrap import indent
from typing import ClassVar, NamedTuple

from mlgo.acl.advice import export_warnings, how_to_load
from mlgo.document import MAX_BYTES
from mlgo.errors import FormatError, MlgoError
from mlgo.files import Kind, OutputFile, StrPath, read_file, require_outputs, together, write_file
from mlgo.gemm.config import Candidate, from_label
from mlgo.gemm.keys import GEMM
from mlgo.gemm.problem import DTYPES
from mlgo.options import CODE, HEURISTICS, MODEL, PICKS, REPORT, WORK_GROUPS
from mlgo.trees.card import Card, card_path, digest, format_card, read_card
from mlgo.trees.code.c import function_names, render_c, struct_fields
from mlgo.trees.code.c_expression import c_name
from mlgo.trees.code.common import NAME, require_name, same_trees
from mlgo.trees.code.python import render_python
from mlgo.trees.code.triton import render_picks
from mlgo.trees.dotmlgo import parse, read_forests, render, require_ip
from mlgo.trees.entry import Entry
from mlgo.trees.forest import Forest
from mlgo.trees.tree import leaves

DEFAULT_OUTPUTS = HEURISTICS, CODE, PICKS

_USE_CODE = "Write code instead: name the output pick.py for Python, or pick.h for C"
_CHECKSUM = "SHA-256 of the lines above: "  # the last comment in code


class Contents(NamedTuple):
    """What was written, as a table with a line above it and perhaps one below."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    align: str
    footnote: str = ""


class Output(ABC):
    """One file of trees, and the files that go with it. Make one with `output_at`."""

    def __init__(self, path: Path, name: str | None = None, *, by_default: bool = False) -> None:
        self.path, self.name, self._by_default = path, name, by_default
        self.is_renamed = False  # `made_from` found code whose function has another name than `name`
        # A file of another name keeps its own model and report, so that several can share a folder.
        self.model = MODEL if path in DEFAULT_OUTPUTS else self.own_model

    @property
    def own_model(self) -> Path:
        return Path(f"{self.path}.{MODEL}")

    @property
    def report(self) -> Path:
        return self.model.with_name(self.model.name.removesuffix(MODEL.name) + REPORT.name)

    @property
    @abstractmethod
    def files(self) -> list[OutputFile]:
        """The files that `write` writes."""

    @property
    def work_groups(self) -> Path | None:
        """Where ACL's table of work-group sizes goes, if ACL can read this file."""
        return None

    def require_replaceable(self, inputs: Sequence[StrPath] = ()) -> None:
        """Raise unless `files` may be written. What the user did not name must be mlgo's own work."""
        require_outputs(*self.files, inputs=inputs, remedy="give the output another name")
        if not (self._by_default and self.path.exists()):
            return
        if (content := self.path.read_bytes()) and not self._is_as_written(content):
            raise MlgoError(
                f"cannot write {self.path}: it may have been edited, or made by another program. Move that "
                f"file, or name the output yourself: another name keeps it, and {self.path} replaces it"
            )

    @abstractmethod
    def _is_as_written(self, content: bytes) -> bool:
        """Whether the file, whose bytes these are, is just as mlgo wrote it."""

    @abstractmethod
    def made_from(self, entries: Sequence[Entry]) -> list[Entry] | None:
        """A model's entries, as the file names and orders them; None unless it was exported from those."""

    def share_of(self, entries: Sequence[Entry]) -> list[Entry]:
        """Those of a model's entries that the file holds."""
        return list(entries)

    def require_any_candidate(self, owner: str) -> None:  # noqa: B027
        """Raise unless the file can hold whatever candidates `owner` lists."""

    def require_room(self, ip: str, offered: Mapping[str, Sequence[Candidate]]) -> None:  # noqa: B027
        """Raise unless the file could hold a device's choice among these candidates, by data type."""

    @abstractmethod
    def write(self, entries: Sequence[Entry], ip: str | None = None) -> list[Entry]:
        """Write the file, and return the entries as it or its card has them. An error writes nothing.

        `ip` names the entries that have none or, if all have one, renames them all.
        """

    @abstractmethod
    def contents(self, entries: Sequence[Entry]) -> Contents: ...

    @abstractmethod
    def purpose(self, entries: Sequence[Entry]) -> str:
        """What the file is, to follow its name."""

    def call(self, entries: Sequence[Entry]) -> str | None:
        """A few lines that call the file, if it is code. They run as they stand."""
        return None

    @abstractmethod
    def instructions(self, entries: Sequence[Entry], work_groups: Path | None = None) -> str:
        """How to use the file, in full. `work_groups` is the table that was written for it, if one was."""

    @abstractmethod
    def how_to_install(self, entries: Sequence[Entry], work_groups: Path | None) -> str:
        """The next step, once a race has shown a gain."""

    @abstractmethod
    def how_to_check(self, entries: Sequence[Entry], model: Path) -> str:
        """The next step, where nothing was raced."""


def output_at(path: StrPath, name: str | None = None, *, by_default: bool = False) -> Output:
    """The output that a path's extension calls for. `name` is that of the function in code.

    `by_default` says that the user did not name the path.
    """
    path, extension = Path(path), Path(path).suffix.lower()
    if extension in (".c", ".cc", ".cpp", ".cu"):
        raise MlgoError(f"cannot write {path}: C and C++ are exported as a header, so end the name in .h")
    if extension == ".py":
        return _PythonModule(path, name, by_default=by_default)
    if extension in (".h", ".hh", ".hpp", ".cuh"):
        return _CHeader(path, name, by_default=by_default)
    if name is not None:
        raise MlgoError(f"--name names a function, but {path} is not code: leave it out, or write pick.py")
    return DotMlgoFile(path, by_default=by_default)


class DotMlgoFile(Output):
    """A .mlgo file and its card, for ACL or for `Predictor`."""

    @property
    def files(self) -> list[OutputFile]:
        return [(self.path, Kind.DOTMLGO), (card_path(self.path), Kind.CARD)]

    @property
    def work_groups(self) -> Path:
        return self.path.with_name(WORK_GROUPS)

    def _is_as_written(self, content: bytes) -> bool:
        try:
            card = read_card(self.path)
        except FormatError:
            return False
        return card is not None and card.describes(content)

    def made_from(self, entries: Sequence[Entry]) -> list[Entry] | None:
        def text(forest: Forest | None) -> str | None:
            return render({("any", DTYPES[0]): forest}) if forest else None

        found, texts = [], [(entry, text(entry.forest)) for entry in entries]
        for (ip, dtype), forest in read_forests(self.path).items():
            held = text(forest)
            alike = [entry for entry, own in texts if entry.dtype == dtype and own == held]
            if not alike:
                return None
            # `export --ip` may have renamed it.
            found.append(replace(next((entry for entry in alike if entry.ip == ip), alike[0]), ip=ip))
        return found if len(found) == len(entries) else None

    def require_any_candidate(self, owner: str) -> None:
        raise MlgoError(
            f"cannot write {self.path}: a .mlgo file holds only mlgo's own configs, and not the candidates "
            f"of {owner}. Give a name that ends in .py for Python, or in .h for C"
        )

    def require_room(self, ip: str, offered: Mapping[str, Sequence[Candidate]]) -> None:
        for dtype, candidates in offered.items():
            if dtype not in DTYPES or not any(candidate.config for candidate in candidates):
                raise MlgoError(
                    f"cannot write {self.path}: a .mlgo file holds only configs for {', '.join(DTYPES)}, and "
                    f"not these {dtype} candidates. Give -o {CODE} for Python, or -o pick.h for C"
                )
        _require_named(ip)

    def write(self, entries: Sequence[Entry], ip: str | None = None) -> list[Entry]:
        named = [replace(e, warnings=(*e.warnings, *export_warnings(e))) for e in _named(entries, ip)]
        forests: dict[tuple[str, str], Forest] = {}
        for entry in named:
            forest = _forest(entry)
            _require_named(entry.ip)
            if (entry.ip, entry.dtype) in forests:
                raise MlgoError(
                    f"two models have {entry.dtype} trees for {entry.ip}, but a file holds one set: "
                    "leave one out, or train one model on all the timings"
                )
            forests[entry.ip, entry.dtype] = forest
        content = render(forests).encode()
        written = parse(content, f"the text for {self.path}")
        for entry in named:
            _require_same_answers(entry, written[entry.ip, entry.dtype])
        card = Card(digest(content), tuple(named))
        self.require_replaceable()
        with together():
            write_file(card_path(self.path), Kind.CARD, format_card(card))
            write_file(self.path, Kind.DOTMLGO, content)
        return named

    def contents(self, entries: Sequence[Entry]) -> Contents:
        rows = []
        for entry in entries:
            trees = _forest(entry).trees.items()
            sizes = ", ".join(f"{strategy or 'strategy'} {len(leaves(tree))}" for strategy, tree in trees)
            rows.append((entry.ip, entry.dtype, entry.reader, len(entry.problems), sizes))
        return Contents(
            f"Wrote {self.path}, and {card_path(self.path)} with the shapes that it was trained on and its "
            "scores.",
            ("GPU's name (ip)", "dtype", "for", "problems", "leaves in the file"),
            rows,
            "<<<>",
            "The file spells the tree several times over, and each pin as further leaves.",
        )

    def purpose(self, entries: Sequence[Entry]) -> str:
        card = "" if for_acl(entries) else f"; keep {card_path(self.path.name)} beside it"
        return f"picks a config for each GEMM{card}"

    def instructions(self, entries: Sequence[Entry], work_groups: Path | None = None) -> str:
        if for_acl(entries):
            return how_to_load(self.path, work_groups)
        return f"To load it in Python: mlgo.Predictor({str(self.path)!r})"

    def how_to_install(self, entries: Sequence[Entry], work_groups: Path | None) -> str:
        if for_acl(entries):
            files = " and ".join(str(path) for path in (self.path, work_groups) if path)
            return f"copy {files} to the device, and follow Install in {shlex.quote(str(self.report))}"
        return f"use it from Python, with mlgo.Predictor({str(self.path)!r}).matmul(a, b)"

    def how_to_check(self, entries: Sequence[Entry], model: Path) -> str:
        if for_acl(entries):
            return f"mlgo check {shlex.quote(str(self.path))}"
        return f"mlgo verify {shlex.quote(str(self.path))}, to see whether it is faster than none"


def function_in(code: str) -> str | None:
    """The name of the function in exported Python or C."""
    named = re.search(r"^(?:def (\w+)\(|#ifndef MLGO_(\w+)_H\s*$)", code, re.MULTILINE)
    return named[1] or named[2] if named else None


def is_importable(module: str) -> bool:
    return module.isidentifier() and not iskeyword(module)


class _Code(Output):
    """A function that depends on nothing, for one device."""

    _comment: ClassVar[str]

    def __init__(self, path: Path, name: str | None, *, by_default: bool) -> None:
        super().__init__(path, name, by_default=by_default)
        self._function = NAME if name is None else name
        require_name(self._function)

    @property
    def files(self) -> list[OutputFile]:
        return [(self.path, Kind.CODE)]

    def _is_as_written(self, content: bytes) -> bool:
        code, found, checksum = content.rpartition(f"{self._comment} {_CHECKSUM}".encode())
        return not found or checksum.strip() == digest(code).encode()  # 0.1.0 wrote none

    def made_from(self, entries: Sequence[Entry]) -> list[Entry] | None:
        """Code has the device that comes first. A function that was not named keeps the name that it has."""
        content = read_file(self.path, limit=MAX_BYTES)
        text = content.decode(errors="replace")
        if not (function := function_in(text)):
            return None
        self._function = function
        self.is_renamed = self.name not in (None, self._function)
        try:
            for ip in dict.fromkeys(entry.ip for entry in entries):
                ordered = sorted(entries, key=lambda entry: entry.ip not in (ip, ""))
                if same_trees(text, self._render(self.share_of(ordered))):
                    return ordered if self._is_as_written(content.replace(b"\r\n", b"\n")) else None
            return None
        finally:
            self._function = self.name or self._function

    def share_of(self, entries: Sequence[Entry]) -> list[Entry]:
        ip = next((entry.ip for entry in entries if entry.ip), "")
        return [entry for entry in entries if entry.ip in (ip, "")]

    def write(self, entries: Sequence[Entry], ip: str | None = None) -> list[Entry]:
        """Write the code. If some entries already have `ip`, it picks those out."""
        named = _named([entry for entry in entries if entry.ip == ip] or entries, ip)
        self._require_one_file(named)
        code = self._render(named) + "\n"
        self.require_replaceable()
        write_file(self.path, Kind.CODE, f"{code}{self._comment} {_CHECKSUM}{digest(code.encode())}\n")
        return named

    def _require_one_file(self, named: Sequence[Entry]) -> None:
        if len({entry.kernel for entry in named}) > 1:
            raise MlgoError(f"cannot write {self.path}: Triton's kernels are exported alone, as in {PICKS}")
        for dtype, number in Counter(entry.dtype for entry in named).items():
            if number > 1:
                ips = sorted({entry.ip for entry in named if entry.dtype == dtype} - {""})
                remedy = (
                    f"choose one of {', '.join(ips)} with --ip"
                    if len(ips) > 1
                    else "give only one model for it"
                )
                raise MlgoError(
                    f"there are {number} trees for {dtype}, but code holds one for a type: {remedy}"
                )
        if other := next((entry.keys for entry in named if entry.keys != named[0].keys), None):
            raise MlgoError(
                f"code has one list of keys, but those of these trees differ in name or kind "
                f"({named[0].keys} and {other}): export the models apart"
            )

    def contents(self, entries: Sequence[Entry]) -> Contents:
        rows = [(e.title, len(e.problems), len(leaves(e.tree)), len(e.pins), len(e.answers)) for e in entries]
        return Contents(
            f"Wrote {self.path}.", ("dtype", "problems", "leaves", "pins", "candidates"), rows, "<>>>>"
        )

    def purpose(self, entries: Sequence[Entry]) -> str:
        return "picks a candidate for any shape"

    @abstractmethod
    def call(self, entries: Sequence[Entry]) -> str: ...

    def instructions(self, entries: Sequence[Entry], work_groups: Path | None = None) -> str:
        return f"To call it:\n{indent(self.call(entries), '  ')}"

    def how_to_install(self, entries: Sequence[Entry], work_groups: Path | None) -> str:
        load, *calls = (f"`{line}`" for line in self.call(entries).splitlines())
        return f"use it with {load}, then {' or '.join(calls)}"

    def how_to_check(self, entries: Sequence[Entry], model: Path) -> str:
        bench = "" if all(entry.forest for entry in entries) else " --bench FILE.py"
        return f"mlgo verify {shlex.quote(str(model))}{bench}, to race these choices"

    @abstractmethod
    def _render(self, entries: Sequence[Entry]) -> str: ...


class _PythonModule(_Code):
    """One function or, for Triton's kernels, their picks on any number of GPUs."""

    _comment = "#"

    def share_of(self, entries: Sequence[Entry]) -> list[Entry]:
        return list(entries) if for_triton(entries) else super().share_of(entries)

    def purpose(self, entries: Sequence[Entry]) -> str:
        return (
            "gives each kernel its config, with no tuning"
            if for_triton(entries)
            else super().purpose(entries)
        )

    def how_to_check(self, entries: Sequence[Entry], model: Path) -> str:
        if for_triton(entries):
            return f"mlgo verify {shlex.quote(str(model))} --triton COMMAND, to race these choices"
        return super().how_to_check(entries, model)

    def _require_one_file(self, named: Sequence[Entry]) -> None:
        if not for_triton(named):
            super()._require_one_file(named)

    def call(self, entries: Sequence[Entry]) -> str:
        name, module, dtype = self._function, self.path.stem, entries[0].dtype
        if for_triton(entries) and is_importable(module):
            return f"import {module}\n{module}.install()"
        if for_triton(entries):  # torch.compile needs a real module, which runpy does not make
            return f"import importlib\nimportlib.import_module({module!r}).install()"
        load = f"from {module} import {name}"
        if not is_importable(module):
            load = f"import runpy; {name} = runpy.run_path({str(self.path)!r})[{name!r}]"
        shape = "m, n, k" if entries[0].keys == GEMM else ", ".join(entries[0].keys.names)
        return f"{load}\ncandidate = {name}({shape}{'' if dtype == 'f32' else f', dtype={dtype!r}'})"

    def _render(self, entries: Sequence[Entry]) -> str:
        return render_picks(entries) if for_triton(entries) else render_python(entries, self._function)


class _CHeader(_Code):
    _comment = "//"

    def call(self, entries: Sequence[Entry]) -> str:
        name, keys = self._function, entries[0].keys
        shape = "m, n, k, 1" if keys == GEMM else ", ".join(map(c_name, keys.names))
        array = f"{name}_configs" if struct_fields(entries) else f"{name}_labels"
        calls = (f"{array}[{function}({shape})]" for function in function_names(entries, name))
        return "\n".join((f'#include "{self.path.name}"', *calls))

    def _render(self, entries: Sequence[Entry]) -> str:
        return render_c(entries, self._function)


def for_acl(entries: Sequence[Entry]) -> bool:
    return any(entry.for_acl for entry in entries)


def for_triton(entries: Sequence[Entry]) -> bool:
    return bool(entries) and all(entry.kernel for entry in entries)


def warnings_of(entries: Sequence[Entry]) -> list[str]:
    return list(dict.fromkeys(warning for entry in entries for warning in entry.warnings))


def _named(entries: Sequence[Entry], ip: str | None) -> list[Entry]:
    all_named = all(entry.ip for entry in entries)
    return [replace(entry, ip=ip) if ip and (all_named or not entry.ip) else entry for entry in entries]


def _require_named(ip: str) -> None:
    """Raise unless trees can be exported under `ip`."""
    if not ip:
        raise MlgoError("a timing table names no device: say which GPU it is for, as in --ip g710")
    require_ip(ip)


def _forest(entry: Entry) -> Forest:
    if entry.dtype not in DTYPES:
        raise MlgoError(
            f"DotMLGO holds only the data types {', '.join(DTYPES)}, not {entry.dtype}. {_USE_CODE}"
        )
    if entry.keys != GEMM:
        raise MlgoError(f"DotMLGO asks only about m, n, k and b, and not {entry.keys}. {_USE_CODE}")
    if entry.forest:
        return entry.forest
    labels = sorted(entry.answers)
    opaque = next((label for label in labels if not from_label(label)), labels[0])
    raise MlgoError(
        f"the {entry.dtype} model chooses {opaque!r}, but DotMLGO holds only configs such as "
        f"'reshaped-only-rhs[4 4 4 8 1 0 0]'. {_USE_CODE}"
    )


def _require_same_answers(entry: Entry, forest: Forest) -> None:
    for problem in entry.problems:
        wanted, found = entry.choose(problem), forest.choose(problem)
        if found is None or found != str(from_label(wanted or "") or wanted):
            raise MlgoError(
                f"nothing was written: for {problem} the model chooses {wanted}, but the file would "
                f"give {found or 'no answer'}. If the model was edited, train it again."
            )
