"""The JSON documents in a log. Arm NN's are often not JSON, so this parser asks only that brackets pair up.

It keeps duplicate keys, and takes commas as optional, a name unescaped and log lines anywhere.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from mlgo.errors import FormatError
from mlgo.kinds import PROFILE_OPENING, lenient_text

MAX_DEPTH = 100

_START = re.compile(PROFILE_OPENING)
_TOKEN = re.compile(
    r"""^[ \t]*+"(?P<heading>.*)":[ ]\{[ \t\r]*$          # the key may hold anything, quotes too
      | ^(?:Trace|Debug|Info|Warning|Error|Fatal):.*
      | "(?P<string>(?:[^"\\\n]++|\\.)*+)"?(?P<colon>[ \t]*:)?
      | \[(?P<numbers>[-+.,eE\d\s]*+)\]
      | (?P<open>[\[{]) | (?P<close>[\]}])""",
    re.MULTILINE | re.VERBOSE,
)


@dataclass(slots=True)
class Element:
    """An object or an array. A list of numbers is kept as its text."""

    key: str = ""
    values: dict[str, str] = field(default_factory=dict)  # of a duplicate key, the first
    children: list["Element"] = field(default_factory=list)

    def child(self, *keys: str) -> "Element | None":
        """The child under the first of `keys` that there is."""
        return next((child for key in keys for child in self.children if child.key == key), None)

    def walk(self) -> Iterator["Element"]:
        yield self
        for child in self.children:
            yield from child.walk()


def documents(path: str, content: bytes) -> Iterator[tuple[Element, list[Element]]]:
    """Each document, with the nodes that were still open if the text ended inside it."""
    text, position = lenient_text(content), 0
    while start := _START.search(text, position):
        stack, key, position = [root := Element()], "", len(text)
        for token in _TOKEN.finditer(text, start.start()):
            parent = stack[-1]
            match token.lastgroup:
                case "colon":
                    key = _unescape(token["string"])
                case "string" | "numbers" as kind:
                    parent.values.setdefault(key, token[kind])
                    key = ""
                case "heading" | "open":
                    node, key = Element(_unescape(token["heading"] or "") or key), ""
                    if not node.key and "Name" in parent.values:  # 21.08 prints it before the brace
                        node.values["Name"] = parent.values.pop("Name")
                    parent.children.append(node)
                    stack.append(node)
                    if len(stack) > MAX_DEPTH:
                        raise FormatError(f"{path} nests deeper than the limit of {MAX_DEPTH} levels")
                case "close" if len(stack) > 1:
                    stack.pop()
            if len(stack) == 1 and (root.children or "Graph" in root.values):
                position = token.end()
                break
        yield root, stack[1:]


def _unescape(key: str) -> str:
    try:
        return str(json.loads(f'"{key}"')) if "\\" in key else key
    except ValueError:
        return key
