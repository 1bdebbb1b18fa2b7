"""What a page tells its reader to run: commands, and snippets that work as they stand."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from mlgo.acl.advice import how_to_load
from mlgo.files import Kind, kind_of_file
from mlgo.gemm.ip import device_ip
from mlgo.gemm.problem import Problem
from mlgo.options import CODE, HEURISTICS, MODEL, PICKS, REPORT, STORE
from mlgo.outputs import DotMlgoFile, Output, for_acl, for_triton, function_in, is_importable
from mlgo.report.verdict import Remedy
from mlgo.shapes.suites import SUITES
from mlgo.store.setup import ACL_AGENT, ACL_BENCHMARKS, BENCH_FILE, TABLE, TRITON, Setup
from mlgo.store.verdicts import Verdict
from mlgo.trees.code.c import function_names, struct_fields
from mlgo.trees.code.c_expression import c_string
from mlgo.trees.code.common import NAME, RESERVED_IN_C
from mlgo.trees.entry import Entry
from mlgo.trees.labels import listed

_BLANKS = "COMMAND", "DIR", "NAME", "SOURCE"  # what no store records
_LONGER = "--budget", "10m"
_NUMPY_TYPES = {"f32": "float32", "f16": "float16", "qasymm8": "uint8"}


class Step(NamedTuple):
    text: str
    code: str
    language: Literal["sh", "python", "c", "text"] = "sh"

    @property
    def blanks(self) -> list[str]:
        """The words of a command that the reader must fill in."""
        return [word for word in _BLANKS if self.language == "sh" and word in self.code.split()]


def default_output(entries: Sequence[Entry]) -> Path:
    if for_triton(entries):
        return PICKS
    return HEURISTICS if all(x.forest and (not x.setup or x.setup.readers) for x in entries) else CODE


def stored_flags(setup: Setup) -> list[str]:
    """The flags that open a setup's bench again, as far as a store records them."""
    naming = _flag("--ip", setup.ip, "")
    if setup.bench in (ACL_AGENT, ACL_BENCHMARKS):
        return ["--acl", "DIR", *naming]
    return {
        TABLE: ["--replay", setup.device, *naming],
        BENCH_FILE: ["--bench", setup.kernels.partition(", by ")[0]],
        TRITON: ["--triton", "COMMAND"],
    }.get(setup.bench, [])


@dataclass(frozen=True, kw_only=True)
class Instructions:
    """The steps for one page, to be followed in the folder in which it was made."""

    store: Path
    model: Path
    output: Output
    is_written: bool  # the output
    entries: Sequence[Entry]  # all the model's
    setup: Setup
    setup_id: int | None  # None if the store has no other
    bench_flags: Sequence[str]

    @property
    def verify(self) -> str:
        return _command("verify", self.model, *self.bench_flags, *_flag("--store", self.store, STORE))

    def race(self) -> Step:
        flags = _flag("--store", self.store, STORE) + _flag("--model", self.model, MODEL)
        flags += _flag("--setup", self.setup_id)
        text = f"First see whether the trees are faster than none, and write the verdict to `{REPORT}`:"
        return Step(text, f"{self.verify}\n{_command('report', *flags)}")

    def tune(self, remedy: Remedy, verdict: Verdict, entry: Entry) -> Step:
        """What to run after a verdict that shows no gain."""
        words: list[object] = [*self._sources(verdict, entry), "-o", self.output.path, *self.bench_flags]
        words += _flag("--store", self.store, STORE)
        if remedy is Remedy.TUNE_AGAIN:
            return Step("Next, tune again, which drops any choice that loses:", _command("tune", *words))
        if remedy is Remedy.MORE_TIME:
            return Step("Next, measure for longer:", _command("tune", *words, *_LONGER))
        if self.setup.bench == BENCH_FILE:
            return Step("Next, add other candidates to the bench file, and run:", _command("tune", *words))
        return Step("Next, try every candidate:", _command("tune", *words, "--level", "exhaustive", *_LONGER))

    def install(self, entry: Entry, problem: Problem, work_groups: str | None) -> Iterator[Step]:
        """How to write the output, and use it. The snippets ask `entry` about `problem`."""
        path, unless = self.output.path, ", unless `mlgo tune` has done so" * self.is_written
        naming = [] if entry.ip else ["--ip", "NAME"]
        if entry.kernel:
            yield Step(f"Write the picks{unless}:", self._export(path, *naming))
            text = "Install them in your program, before or after its kernels are imported:"
            yield Step(text, self.output.call(self.entries) or "", "python")
        elif not isinstance(self.output, DotMlgoFile):
            yield from self._picker(entry, problem, unless)
        elif for_acl([entry]):
            commands = f"{self._export(path, *naming)}\n{_command('check', path)}"
            yield Step(f"Write the file from the model{unless}, and check what ACL makes of it:", commands)
            yield Step("Then give it to ACL:", how_to_load(path, work_groups), "text")
        else:
            yield Step(f"Write the file from the model{unless}:", self._export(path, *naming))
            ip = None if entry.ip == device_ip(self.setup.device) else entry.ip or "NAME"
            text = f"Keep its card, `{path}.json`, beside it, and load it in Python:"
            yield Step(text, _matmul(path, ip, problem), "python")

    def _picker(self, entry: Entry, problem: Problem, unless: str) -> Iterator[Step]:
        path, entries = self.output.path, [x for x in self.entries if x.ip in (entry.ip, "")]
        name = self.output.name or _name_at(path)
        flags = [*_flag("--name", name, NAME), *(["--ip", entry.ip] if entries != self.entries else [])]
        in_c = path.suffix.lower() != ".py"
        steps = {path: (f"Write the picker{unless}. It depends on nothing:", in_c)}
        if not (other := path.with_suffix(".py" if in_c else ".h")).exists():  # or it may be another picker
            steps[other] = f"Or write the same trees as {'Python' if in_c else 'C'}:", not in_c
        for file, (text, is_header) in steps.items():
            yield Step(text, self._export(file, *flags))
            if is_header:
                yield Step("Call it from C or C++:", _c_call(file, name, entries, problem), "c")
            else:
                yield Step("Call it from Python:", _python_call(file, name, problem), "python")

    def _export(self, path: Path, *flags: str) -> str:
        return _command("export", path, "--model", self.model, *flags)

    def _sources(self, verdict: Verdict, entry: Entry) -> list[str]:
        """What makes `tune` take up a verdict's network. With no SOURCE, it takes those of its output."""
        is_remembered = any(network.name == verdict.network for network in entry.networks)
        if entry.kernel or (self.is_written and is_remembered):
            return []
        if self.setup.bench == TABLE and verdict.network == self.setup.device:
            return []
        is_source = verdict.network in SUITES or os.path.isfile(verdict.network)
        return [verdict.network if is_source else "SOURCE", "--dtype", verdict.dtype]


def _command(*words: object) -> str:
    return shlex.join(["mlgo", *map(str, words)])


def _flag(flag: str, value: object, default: object = None) -> list[str]:
    return [] if value == default else [flag, str(value)]


def _name_at(path: Path) -> str:
    """The function of the picker at `path`. `tune` keeps its name, so an export must too."""
    is_picker = path.is_file() and kind_of_file(str(path)) is Kind.CODE
    return function_in(path.read_text(errors="replace") if is_picker else "") or NAME


def _matmul(path: Path, ip: str | None, problem: Problem) -> str:
    """One call of `problem`, with its weights prepared beforehand, as every timing assumes."""
    m, n, k, b = problem.shape
    batch = (b,) if b > 1 else ()
    a, w = (f"np.ones({(*batch, *size)}, np.{_NUMPY_TYPES[problem.dtype]})" for size in ((m, k), (k, n)))
    if problem.dtype == "qasymm8":
        a, w = (f"mlgo.Quantized({values}, scale=1.0, zero_point=0)" for values in (a, w))
    return f"""\
import mlgo
import numpy as np

a = {a}
w = {w}
with mlgo.Predictor({str(path)!r}{f", ip={ip!r}" if ip else ""}) as predictor:
    weights = predictor.prepare(w)  # once: the times above do not count packing the weights
    c = predictor.matmul(a, weights)"""


def _python_call(path: Path, name: str, problem: Problem) -> str:
    load = f"from {path.stem} import {name}"
    if not is_importable(str(path).removesuffix(".py")):
        load = f"import runpy\n\n{name} = runpy.run_path({str(path)!r})[{name!r}]"
    arguments = [*map(repr, problem.shape), *([] if problem.dtype == "f32" else [f"dtype={problem.dtype!r}"])]
    return f"{load}\n\nprint({name}({', '.join(arguments)}))  # {', '.join(problem.keys.names)}"


def _c_call(path: Path, name: str, entries: Sequence[Entry], problem: Problem) -> str:
    functions = dict(zip((entry.dtype for entry in entries), function_names(entries, name), strict=True))
    arguments = ", ".join(c_string(x) if isinstance(x, str) else str(int(x)) for x in problem.shape)
    lines = [
        f"const int chosen = {functions[problem.dtype]}({arguments});  // {', '.join(problem.keys.names)}",
        "if (chosen < 0) {",
        "    return 1;  // no candidate can run that shape",
        "}",
        f"puts({name}_labels[chosen]);",
        *_dispatch(name, entries),
    ]
    body = "".join(f"    {line}".rstrip() + "\n" for line in lines)
    return f'#include <stdio.h>\n#include "{path}"\n\nint main(void) {{\n{body}}}'


def _dispatch(name: str, entries: Sequence[Entry]) -> Iterator[str]:
    """A `switch` on the whole-number field that varies most among the choices, if they have one."""
    choices = [x for entry in entries for x in map(listed, entry.answers) if isinstance(x, dict)]
    values = {
        field: {int(choice[field] or 0) for choice in choices if field in choice}
        for field, kind in struct_fields(entries).items()
        # The header spells any other name in its own way.
        if kind == "int "
        and re.fullmatch(r"[A-Za-z]\w*", field, re.ASCII)
        and not RESERVED_IN_C.fullmatch(field)
    }
    if not any(values.values()):
        return
    field = max(values, key=lambda field: len(values[field]))
    yield from ("", f"const struct {name}_config *config = &{name}_configs[chosen];")
    yield f"switch (config->{field}) {{"
    for value in sorted(values[field]):
        yield f'case {value}: puts("run your kernel for {field} = {value}"); break;'
    yield "}"
