"""The worker process in which a bench file runs."""

import ast
import atexit
import faulthandler
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout, suppress
from copy import deepcopy
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from mlgo.benches.bench_file.bench import Declarations, Raised, parse
from mlgo.benches.bench_file.symbols import Untraceable
from mlgo.benches.bench_file.tracing import rules_of
from mlgo.errors import MlgoError
from mlgo.gemm.keys import SIZES, require_key_names
from mlgo.gemm.problem import Problem
from mlgo.store.records import Failure, Fault, Rules
from mlgo.tables.limits import MAX_CANDIDATES
from mlgo.text import printable
from mlgo.trees.labels import label_of

T = TypeVar("T")

_LEAST_US, _MOST_US = 1e-12, 1e12  # wide enough for a time in seconds, which gets a warning
_SLIPS = NameError, AttributeError, TypeError, LookupError, ImportError  # of Python, and not of a device
_NEEDED = {
    "candidates": "a list of the ways to run a product, such as dicts or strings",
    "measure": "a function `measure(problem, candidate)` that returns the microseconds of one run",
}

_MOST_CHARACTERS = 2000  # of an error; a compiler's may hold a whole program


class Service:
    """The calls that a parent can make."""

    def open(self, path: Path, stack_file: str, limit_s: float) -> Declarations:
        """Import the file. If the process dies, or that takes `limit_s`, `stack_file` says where it was."""
        self._places, self._pid = Places(path), os.getpid()
        stack = os.open(stack_file, os.O_WRONLY | os.O_TRUNC)
        faulthandler.enable(stack)
        faulthandler.dump_traceback_later(limit_s, file=stack)
        try:
            self._names = self._call(_run, path)
        except BaseException as error:
            raise MlgoError(self._places.explained(error, "")) from None
        faulthandler.cancel_dump_traceback_later()
        for name, meaning in _NEEDED.items():
            if name not in self._names:
                raise MlgoError(f"{path.name} has no `{name}`: a bench file needs {meaning}")
        self._candidates = self._labelled(self._names["candidates"])
        self._measure = self._function("measure")
        self._valid = None if self._names.get("valid") is None else self._function("valid")
        return Declarations(list(self._candidates), self._keys(), self._device(), has_valid=bool(self._valid))

    def valid(self, problems: Sequence[Problem], labels: Sequence[str]) -> list[bytes]:
        """A mask for each problem: a 1 or a 0 for each label."""
        return [bytes(self._is_valid(problem, label) for label in labels) for problem in problems]

    def rules(self, problems: Sequence[Problem], labels: Sequence[str]) -> Rules:
        """What `valid` comes to for each label. What it prints on so many probes would only be noise."""

        def explain(error: BaseException) -> str:
            return self._places.explained(
                error, "valid", str(error) if isinstance(error, Untraceable) else ""
            )

        with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
            return rules_of({label: partial(self._call_valid, label) for label in labels}, problems, explain)

    def measure(self, problem: Problem, label: str) -> float | Raised | Failure:
        try:
            returned = self._call(self._measure, problem, deepcopy(self._candidates[label]))
        except BaseException as error:  # `sys.exit` too
            fault = Fault.WRONG if _is_a_wrong_product(error) else Fault.RUN
            failure = Failure(fault, self._places.explained(error, "measure"))
            return Raised(failure, is_slip=isinstance(error, _SLIPS))
        with suppress(Exception):  # a scalar of numpy's or PyTorch's will do
            if not isinstance(returned, str | bytes | bool) and _LEAST_US <= float(returned) <= _MOST_US:
                return float(returned)
        return Failure(
            Fault.WRONG,
            f"{self._places.of('measure')}: `measure` returned {printable(f'{returned!r:.40}')}, but it must "
            "return the microseconds of one run, above zero, or else raise",
        )

    def finish(self) -> None:
        """Let the file remove its temporary folders, since the process is about to be killed."""
        atexit._run_exitfuncs()

    def _call(self, function: Callable[..., T], *arguments: object) -> T:
        """Call the user's code. A child that it forks must end there, and not go on to serve calls."""
        try:
            return function(*arguments)
        finally:
            if os.getpid() != self._pid:
                _exit_as_python_would(sys.exception())

    def _call_valid(self, label: str, problem: Problem) -> object:
        assert self._valid
        return self._call(self._valid, problem, deepcopy(self._candidates[label]))

    def _is_valid(self, problem: Problem, label: str) -> bool:
        try:
            return bool(self._call_valid(label, problem))
        except BaseException as error:
            explained = self._places.explained(error, "valid")
            raise MlgoError(f"{explained} (`valid` was asked about {label} on {problem})") from None

    def _labelled(self, candidates: object) -> dict[str, object]:
        place = self._places.of("candidates")
        if not isinstance(candidates, list | tuple | range):
            raise MlgoError(
                f"{place}: `candidates` is of type {type(candidates).__name__}, but it must be a list, "
                "whose first item is the default"
            )
        if not 0 < len(candidates) <= MAX_CANDIDATES:
            raise MlgoError(
                f"{place}: `candidates` has {len(candidates):,} items: list from 1 to {MAX_CANDIDATES:,}"
            )
        labelled: dict[str, object] = {}
        for number, candidate in enumerate(candidates):
            try:
                label = label_of(candidate)
            except ValueError as error:
                place = self._places.of_candidate(number, len(candidates))
                raise MlgoError(f"{place}: candidates[{number}]: {error}") from None
            if label in labelled:
                place, first = self._places.of_candidate(number, len(candidates)), list(labelled).index(label)
                raise MlgoError(
                    f"{place}: {candidate!r:.200} is listed twice, as candidates[{first}] and "
                    f"candidates[{number}]: remove one"
                )
            labelled[label] = candidate
        return labelled

    def _function(self, name: str) -> Callable[[Problem, object], Any]:
        function: Callable[[Problem, object], Any] = self._names[name]
        try:
            with suppress(ValueError):  # a compiled function may have no signature
                inspect.signature(function, follow_wrapped=False).bind(None, None)
        except TypeError as error:
            raise MlgoError(
                f"{self._places.of(name)}: `{name}` must be a function of (problem, candidate): {error}"
            ) from None
        return function

    def _keys(self) -> tuple[str, ...]:
        keys, place = self._names.get("keys", SIZES), self._places.of("keys")
        if not isinstance(keys, list | tuple):
            raise MlgoError(
                f'{place}: `keys` is {keys!r:.60}, but must be a list of names, such as ["seq", "causal"]. '
                "If it is for something else, rename it"
            )
        try:
            require_key_names(keys)
        except ValueError as error:
            raise MlgoError(f"{place}: {error}") from None
        return tuple(keys)

    def _device(self) -> str | None:
        device = self._names.get("device")
        if device is not None and not (isinstance(device, str) and device.strip()):
            raise MlgoError(
                f"{self._places.of('device')}: `device` is {device!r:.60}, but it names the setup, so it "
                'must be text such as "RTX 4090". If it is for something else, rename it'
            )
        return device and printable(" ".join(device.split()))


def _exit_as_python_would(error: BaseException | None) -> NoReturn:
    code = error.code if isinstance(error, SystemExit) else error
    if not isinstance(code, int | None):
        print(code, file=sys.stderr)
    os._exit(code if isinstance(code, int) else int(code is not None))


def _run(path: Path) -> dict[str, Any]:
    """Import the file as Python would from its folder, but never from bytecode, which may be stale."""
    sys.argv, sys.dont_write_bytecode = [str(path)], True
    sys.path.insert(0, str(path.parent))
    name = "__bench__" if path.stem in sys.modules else path.stem
    spec = spec_from_file_location(name, path.with_suffix(".py"))
    assert spec
    sys.modules[name] = module = module_from_spec(spec)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return vars(module)


class Places:
    """Names the line of a bench file that an error is about."""

    def __init__(self, path: Path) -> None:
        self._path, self._tree = path, parse(path)

    def explained(self, error: BaseException, function: str, message: str = "") -> str:
        """The user's own error, or else `message`, after the last line of the bench file that led to it."""
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(self._path)]
        place = f"{self._path.name}, line {lines[-1]}" if lines else self.of(function)
        beside = [frame for frame in frames if Path(frame.filename).parent == self._path.parent]
        if beside and beside[-1].filename != str(self._path):
            place += f", then {Path(beside[-1].filename).name}, line {beside[-1].lineno}"
        message = message or "".join(traceback.format_exception_only(error)).strip()
        return printable(f"{place}: {message[:_MOST_CHARACTERS]}")

    def of(self, name: str) -> str:
        """Where a name is bound, as in `kernels.py, line 3`."""
        node = self._binding(name)
        return f"{self._path.name}, line {node.lineno}" if node else self._path.name

    def of_candidate(self, number: int, count: int) -> str:
        """The candidate's own line, if the list is written out."""
        items = getattr(getattr(self._binding("candidates"), "value", None), "elts", ())
        if len(items) == count:
            return f"{self._path.name}, line {items[number].lineno}"
        return self.of("candidates")

    def _binding(self, name: str) -> ast.stmt | None:
        """The last statement that defines, imports or assigns `name`."""
        for statement in reversed(self._tree.body):
            for node in [statement] if isinstance(statement, ast.FunctionDef) else ast.walk(statement):
                stored = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id
                if name in (stored, getattr(node, "asname", None) or getattr(node, "name", None)):
                    return statement
        return None


def _is_a_wrong_product(error: BaseException) -> bool:
    """Whether a check of the result raised this. A bare `assert` may only say that a shape does not suit."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    by_a_test = frame.f_globals.get("__name__", "").startswith(("numpy.testing", "torch.testing"))
    return type(error) is ArithmeticError or (isinstance(error, AssertionError) and by_a_test)
