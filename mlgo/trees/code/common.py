"""What Python and C have in common: their names, the opening comment, and a tree as lines of code."""

import keyword
import math
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from mlgo.errors import MlgoError
from mlgo.files import CODE_OPENING
from mlgo.gemm.expression import EXACT
from mlgo.gemm.features import features, float32, indicated
from mlgo.gemm.keys import Keys
from mlgo.gemm.problem import Problem
from mlgo.text import count, percent
from mlgo.trees.card import digest
from mlgo.trees.entry import Entry, Ranking
from mlgo.trees.formula import Cost
from mlgo.trees.preorder import flatten_rankings
from mlgo.trees.scores import Score
from mlgo.trees.tree import Branch, Leaf, Tree, nodes

NAME = "pick"
RESERVED_IN_C = re.compile(
    "alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|catch|char(8_t|16_t|32_t)?|class|compl|"
    "co_(await|return|yield)|concept|const(eval|expr|init)?|(const|dynamic|reinterpret|static)_cast|continue|"
    "decltype|default|delete|do|double|else|enum|explicit|export|extern|false|float|for|friend|goto|if|inline|"
    "int|long|main|mutable|namespace|new|noexcept|not|not_eq|nullptr|operator|or|or_eq|private|protected|"
    "public|register|requires|restrict|return|short|signed|sizeof|static(_assert)?|std|struct|switch|template|"
    "this|thread_local|throw|true|try|type(def|id|name|of)|union|unsigned|using|virtual|void|volatile|wchar_t|"
    "while|xor(_eq)?|"
    # Macros of compilers, of the standard headers, and of our own.
    r"linux|unix|i386|sun|mips|sparc|WIN32|assert|complex|errno|offsetof|std(in|out|err)|EOF|I|NULL|(mlgo|MLGO)_\w*"
)
_USED_IN_PYTHON = {"ValueError", "abs", "bool", "float", "len", "map", "max", "min", "str"}
_ABOUT_THE_TREES = re.compile(
    r"^(?:#|//)   ((?:Trained on|Share of best|On measured|Fingerprint)\b.*?)\r?$", re.M
)


class Question(NamedTuple):
    """A line that asks a branch's question, or its opposite. A block follows."""

    depth: int
    branch: Branch[Ranking]
    is_opposite: bool


class Answer(NamedTuple):
    """A leaf, which ends its block, with the pins of the problems that reach it."""

    depth: int
    ranking: Ranking
    pins: Mapping[Problem, str]


def require_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z]\w{0,62}", name, re.ASCII):
        raise MlgoError(f"{name!r} cannot name a function: use a letter, then up to 62 letters, digits and _")
    if keyword.iskeyword(name) or RESERVED_IN_C.fullmatch(name) or name in _USED_IN_PYTHON:
        raise MlgoError(
            f"{name!r} cannot name a function, since Python, C or C++ reserves it: choose another"
        )


def numbering(entries: Sequence[Entry], labels: Iterable[str]) -> dict[str, int]:
    """The index of each of `labels`: its place in the bench's list or, with no list, in sorted order."""
    wanted = set(labels)
    order = dict.fromkeys([*(rule.candidate for entry in entries for rule in entry.rules), *sorted(wanted)])
    return {label: index for index, label in enumerate(order) if label in wanted}


def tree_lines(entry: Entry) -> Iterator[Question | Answer]:
    """The lines of a tree. The smaller side of a branch is its block, so that blocks never nest deep."""
    sizes: dict[int, int] = {}
    for node in reversed(list(nodes(entry.tree))):
        sizes[id(node)] = 1 if isinstance(node, Leaf) else sizes[id(node.yes)] + sizes[id(node.no)]
    values = {problem: features(problem) for problem in entry.pins}
    stack: list[tuple[Tree[Ranking], list[Problem], int]] = [(entry.tree, list(entry.pins), 0)]
    while stack:
        node, pinned, depth = stack.pop()
        if isinstance(node, Leaf):
            yield Answer(depth, node.value, {problem: entry.pins[problem] for problem in pinned})
            continue
        yes = node.yes, [p for p in pinned if values[p][node.feature] <= node.threshold]
        no = node.no, [p for p in pinned if values[p][node.feature] > node.threshold]
        is_opposite = sizes[id(node.yes)] > sizes[id(node.no)]
        yield Question(depth, node, is_opposite)
        inside, after = (no, yes) if is_opposite else (yes, no)
        stack += (*after, depth), (*inside, depth + 1)


def exact_test(question: Question, keys: Keys) -> str | None:
    """The question as a condition that needs no rounding. A ratio has none."""
    feature, threshold = question.branch.feature, question.branch.threshold
    if not set(feature.split(" * ")) <= set(keys.numbers):
        return indicated(feature, is_set=question.is_opposite)
    # The greatest whole number whose float32 passes.
    least = math.floor(max(min(threshold, EXACT / 2), -EXACT / 2))
    nearby = range(least, least + 2 + (abs(least) >> 22))
    bound = least + max(bisect_right(nearby, threshold, key=float32) - 1, 0)
    return f"{feature} {'>' if question.is_opposite else '<='} {bound}"


def listed_cost(cost: Cost) -> str:
    return ", ".join(map(repr, (cost.rows, cost.columns, *cost.weights)))


def heading(entries: Sequence[Entry], quote: Callable[[str], str]) -> Iterator[str]:
    """The lines of the opening comment. `quote` makes any text safe to stand in one.

    The first two hold none, since Python would take the name of an encoding from them.
    """
    yield f"{CODE_OPENING} Another export replaces this file, edits and all."
    yield "A share of best is the best time / the chosen time, as a geometric mean over stored timings."
    for entry in entries:
        scores = entry.scores
        device = str(entry.setup) if entry.setup else entry.ip
        ranges = ", ".join(f"{name} {low} to {high}" for name, (low, high) in entry.ranges.items())
        yield ""
        yield f"{quote(entry.dtype)} on {quote(device) if device else 'the unnamed device of a timing table'}"
        yield f"  Trained on {count(scores.problems, 'problem')}{': ' if ranges else ''}{ranges}."
        yield f"  Share of best on unseen problems: {_share(scores.unseen)}"
        yield f"  On measured problems, with {count(len(entry.pins), 'pin')}: {_share(scores.measured)}"
        yield f"  The best single candidate: {_share(scores.single.score if scores.single else None)}"
        if scores.sparse:
            cells = f"{scores.cells:,} of {scores.problems * scores.candidates:,} cells"
            yield f"  Only {cells} were measured, so the true shares may be lower."
        yield f"  Fingerprint: {_fingerprint(entry)}"
        for warning in entry.warnings:
            yield f"  Warning: {quote(warning)}"


def same_trees(code: str, rendered: str) -> bool:
    """Whether `code` says of its trees what `rendered` does. Release 0.1.0 gave no fingerprint."""
    found, wanted = _ABOUT_THE_TREES.findall(code), _ABOUT_THE_TREES.findall(rendered)
    return found in (wanted, [line for line in wanted if not line.startswith("Fingerprint")])


def identifiers(texts: Sequence[str], *, taken: Sequence[str] = ()) -> dict[str, str]:
    """A distinct part of a name for each text. One that can stand in a name keeps its spelling."""
    parts: dict[str, str] = {}
    spelt = {text: re.sub(r"\W", "_", text, flags=re.ASCII) for text in texts}
    for text in sorted(texts, key=lambda text: (spelt[text] != text or text in taken, text)):
        part, number = spelt[text], 1
        while part in (*taken, *parts.values()):
            part = f"{spelt[text]}_{(number := number + 1)}"
        parts[text] = part
    return parts


def _fingerprint(entry: Entry) -> str:
    """What ties code to its model, however a later release would write that code."""
    choices = (
        flatten_rankings(entry.tree),
        sorted((problem.shape, label) for problem, label in entry.pins.items()),
        sorted(entry.conditions.items()),
        [(label, listed_cost(cost)) for label, cost in entry.formula.items()],
    )
    return digest(ascii(choices).encode())[:12]


def _share(score: Score | None) -> str:
    if not score:
        return "too few timings to say."
    failed = f" The choice failed on {count(score.failed, 'problem')}." if score.failed else ""
    return f"{percent(score.mean)}, and {percent(score.worst)} at worst.{failed}"
