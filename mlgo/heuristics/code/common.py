"""What the two languages share: the comment at the top, the function's name and the shape of a tree."""

import keyword
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mlgo.errors import MlgoError
from mlgo.heuristics.entry import Entry, Ranking
from mlgo.heuristics.scores import Score
from mlgo.heuristics.tree import Leaf, Tree, nodes
from mlgo.kinds import CODE_OPENING
from mlgo.wording import count, percent

NAME = "pick"
_OPPOSITE = {"<": ">=", "<=": ">", "==": "!=", ">=": "<", ">": "<="}
_RESERVED = re.compile(
    "alignas|alignof|and_eq|asm|auto|bitand|bitor|bool|case|catch|char(8_t|16_t|32_t)?|co_(await|return|yield)|"
    "compl|concept|const(eval|expr|init)?|(const|dynamic|reinterpret|static)_cast|decltype|default|delete|do|"
    "double|enum|explicit|export|extern|false|float|friend|goto|inline|int|long|main|mutable|namespace|new|"
    "noexcept|not_eq|nullptr|operator|or_eq|private|protected|public|register|requires|restrict|short|signed|"
    "sizeof|static(_assert)?|std|struct|switch|template|this|thread_local|throw|true|type(def|id|name|of)|"
    "union|unsigned|using|virtual|void|volatile|wchar_t|xor(_eq)?|ValueError"
)


class TreeLine(NamedTuple):
    """A line of a tree's code: a test whose block follows, or a leaf, which ends its block."""

    depth: int
    node: Tree[Ranking]
    op: str = ""  # the test's, which may be the opposite of the branch's


def require_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z]\w{0,62}", name, re.ASCII):
        raise MlgoError(f"{name!r} cannot name a function: use a letter, then up to 62 letters, digits and _")
    if keyword.iskeyword(name) or _RESERVED.fullmatch(name):
        raise MlgoError(
            f"{name!r} cannot name a function, since Python, C or C++ reserves it: choose another"
        )


def steps(tree: Tree[Ranking]) -> Iterator[TreeLine]:
    """The smaller side of a branch is its block, so blocks nest far less deep than a language allows."""
    sizes: dict[int, int] = {}
    for node in reversed(list(nodes(tree))):
        sizes[id(node)] = 1 if isinstance(node, Leaf) else sizes[id(node.yes)] + sizes[id(node.no)]
    stack = [(tree, 0)]
    while stack:
        node, depth = stack.pop()
        if isinstance(node, Leaf):
            yield TreeLine(depth, node)
        elif sizes[id(node.yes)] <= sizes[id(node.no)]:
            yield TreeLine(depth, node, node.op)
            stack += (node.no, depth), (node.yes, depth + 1)
        else:
            yield TreeLine(depth, node, _OPPOSITE[node.op])
            stack += (node.yes, depth), (node.no, depth + 1)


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
        yield f"  Trained on {count(scores.problems, 'problem')}: {ranges}."
        yield f"  Share of best on unseen problems: {_share(scores.unseen)}"
        yield f"  On measured problems, with {count(len(entry.pins), 'pin')}: {_share(scores.measured)}"
        yield f"  The best single candidate: {_share(scores.single.score if scores.single else None)}"
        if scores.sparse:
            cells = f"{scores.cells:,} of {scores.problems * scores.candidates:,} cells"
            yield f"  Only {cells} were measured, so the true shares may be lower."
        for warning in entry.warnings:
            yield f"  Warning: {quote(warning)}"


def identifiers(dtypes: Sequence[str], *, taken: Sequence[str] = ()) -> dict[str, str]:
    """A distinct suffix for each type. One that can stand in a name keeps its spelling."""
    suffixes: dict[str, str] = {}
    spelt = {dtype: re.sub(r"\W", "_", dtype, flags=re.ASCII) for dtype in dtypes}
    for dtype in sorted(dtypes, key=lambda dtype: (spelt[dtype] != dtype or dtype in taken, dtype)):
        suffix, number = spelt[dtype], 1
        while suffix in (*taken, *suffixes.values()):
            suffix = f"{spelt[dtype]}_{(number := number + 1)}"
        suffixes[dtype] = suffix
    return suffixes


def _share(score: Score | None) -> str:
    if not score:
        return "too few timings to say."
    failed = f" The choice failed on {count(score.failed, 'problem')}." if score.failed else ""
    return f"{percent(score.mean)}, and {percent(score.worst)} at worst.{failed}"
