"""`mlgo check`"""

import shlex
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from mlgo import options
from mlgo.cli.output import next_step, print_json, print_text, warn
from mlgo.errors import FormatError, MlgoError


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE.mlgo", help="The DotMLGO file.", show_default=False)],
    as_json: options.Json = False,
) -> None:
    """Say whether ACL would load a file, and which leaves it would ignore, clamp or crash on.

    The exit code is 1 if ACL would reject the file or crash on a leaf.

    Example: mlgo check heuristics.mlgo
    """
    from mlgo.acl.check import Effect, count_leaves, findings, warnings
    from mlgo.heuristics.heuristics import read_forests

    try:
        forests = read_forests(file)
    except FormatError as error:
        if as_json:
            print_json({"loads": False, "error": str(error), "findings": [], "warnings": []})
        raise MlgoError(f"{error}\nACL would reject the whole file, and use its own heuristics.") from None
    found, remarks = findings(forests), warnings(forests)
    counts = Counter(finding.effect for finding in found)
    if as_json:
        print_json({"loads": True, "error": None, "findings": list(map(asdict, found)), "warnings": remarks})
    else:
        # The worst come last, where they cannot scroll away.
        for f in sorted(found, key=lambda finding: list(Effect).index(finding.effect)):
            print_text(f"{file}: line {f.line}: {f.effect}: {f.ip} {f.dtype} {f.leaf}: {f.reason}")
        for remark in remarks:
            warn(remark)
        total = count_leaves(forests)
        tally = {
            "obeyed as written": total - len(found),
            "obeyed, but clamped on small shapes": counts[Effect.CLAMPED],
            "ignored": counts[Effect.IGNORED],
            "would stop the application": counts[Effect.CRASH],
        }
        parts = "; ".join(f"{count:,} {what}" for what, count in tally.items() if count)
        print_text(f"ACL would load {file}. Leaves: {parts or 'none'}.")
    if counts[Effect.CRASH]:
        raise MlgoError(f"ACL would crash on {file}: mend the leaves marked `crash`, or train with --for acl")
    next_step(f"mlgo predict {shlex.quote(str(file))} M N K")
