"""`mlgo predict`: what a file or a model chooses for some problems."""

from collections.abc import Sequence
from typing import NamedTuple

from mlgo.errors import MlgoError
from mlgo.files import StrPath
from mlgo.gemm.config import ACL_DEFAULT
from mlgo.gemm.problem import DTYPES, Problem, dtypes_of
from mlgo.runtime.predictor import Predictor
from mlgo.runtime.sources import read_trees
from mlgo.trees.entry import Entry


class Answer(NamedTuple):
    problem: Problem
    candidate: str
    source: str
    miss: str = ""  # why the shape needed tuning, if it did not get it
    opaque: bool = False  # the answer is one of the user's own kernels


def predict(file: StrPath, problems: Sequence[Problem], *, ip: str | None, tune: bool) -> list[Answer]:
    """Unless it may `tune`, no device is touched, and the ip is the file's only one by default."""
    forests, facts = read_trees(file, lambda _: None)  # the Predictor gives the warnings
    ips = sorted({name for name, _ in forests})
    if ip is None and not tune:
        if len(ips) != 1:
            raise MlgoError(
                f"{file} has trees for {', '.join(ips)}: choose with --ip" if ips else f"{file} has no trees"
            )
        ip = ips[0]
    # A model may choose labels that are not configs, or have types of its own. A Predictor can run neither.
    entries = {e.dtype: e for e in facts if isinstance(e, Entry) and ip in (e.ip, None)}
    opaque = {dtype: entry for dtype, entry in entries.items() if not entry.forest}
    held = sorted({dtype for name, dtype in forests if ip in (name, None)})
    for dtype in dtypes_of(problems):
        if tune and dtype in opaque:
            raise MlgoError(f"--tune times mlgo's kernels, but {file} chooses among others: leave it out")
        if held and dtype not in held and (opaque or dtype not in DTYPES):
            raise MlgoError(f"{file} has no {dtype} trees: name one of {', '.join(held)} with --dtype")
    answers = []
    with Predictor(file, ip=ip, strict=not tune, tuning_level="exhaustive" if tune else "none") as predictor:
        for problem in problems:
            if problem.dtype in opaque:
                answers.append(
                    Answer(problem, str(opaque[problem.dtype].choose(problem)), "tree", opaque=True)
                )
            elif not tune and (forest := forests.get((ip or "", problem.dtype))) and forest.defers(problem):
                answers.append(Answer(problem, ACL_DEFAULT, "tree"))
            else:
                choice = predictor.predict(problem)
                answers.append(Answer(problem, str(choice.config), choice.source, choice.miss))
    return answers
