"""An entry as plain data, from which `templates/lookup.js` gives the choice for a shape that is typed in.

Expressions go as syntax trees, so the page never runs text from a model as code.
"""

import ast
from typing import Any

from mlgo.gemm.expression import parse
from mlgo.gemm.keys import GEMM
from mlgo.text import label
from mlgo.trees.entry import Entry
from mlgo.trees.formula import is_shortlist
from mlgo.trees.tree import Leaf, nodes


def lookup_data(entry: Entry) -> dict[str, Any]:
    index = {candidate: place for place, candidate in enumerate(entry.conditions)}
    for pinned in entry.pins.values():
        index.setdefault(pinned, len(index))
    tree: list[dict[str, Any]] = []  # in preorder, since a deep tree would be too deep for JSON
    for node in nodes(entry.tree):
        if isinstance(node, Leaf):
            ranking = [index[candidate] for candidate in node.value]
            tree.append({"ranking": ranking, "byFormula": is_shortlist(node.value, entry.formula)})
        else:
            tree.append({"feature": _syntax(parse(node.feature)), "most": node.threshold})
    return {
        "labels": list(map(label, index)),
        "conditions": [_syntax(parse(condition)) for condition in entry.conditions.values()],
        "familiar": _syntax(parse(entry.familiar)),
        "isGemm": entry.keys == GEMM,
        "hasBatch": "b" in entry.keys.sizes,
        "pins": [[*problem.shape, index[candidate]] for problem, candidate in entry.pins.items()],
        "tree": tree,
        "formula": {index[c]: [cost.rows, cost.columns, *cost.weights] for c, cost in entry.formula.items()},
        "fallbacks": [[index[c], _syntax(parse(condition))] for c, condition in entry.fallbacks],
    }


def _syntax(node: ast.expr) -> object:
    """A constant as itself, and anything else as its operator and then its operands."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return ["Name", name]
        case ast.Call(ast.Name(function), operands):
            return [function, *map(_syntax, operands)]
        case ast.BoolOp(op, operands):
            return [type(op).__name__, *map(_syntax, operands)]
        case ast.UnaryOp(sign, operand):
            return [type(sign).__name__, _syntax(operand)]
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
            return [type(operator).__name__, _syntax(left), _syntax(right)]
    raise AssertionError(f"{ast.unparse(node)} is not in the subset")
