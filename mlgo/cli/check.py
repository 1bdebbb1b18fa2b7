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
from mlgo.text import OWN_CHOICE, count


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE.mlgo", help="The DotMLGO file.", show_default=False)],
    json: options.Json = False,
) -> None:
    """Say whether ACL would load a file, and which leaves it would ignore, clamp or crash on.

    The exit code is 1 if ACL would reject the file or crash on a leaf.

    Example: mlgo check heuristics.mlgo
    """
    from mlgo.acl.check import Effect, count_leaves, findings, warnings
    from mlgo.gemm.ip import ACL_IPS
    from mlgo.trees.load import read_forests

    try:
        forests = read_forests(file)
    except FormatError as error:
        if json:
            print_json({"loads": False, "error": str(error), "findings": [], "warnings": []})
        raise MlgoError(f"ACL would reject the whole file, and use its own heuristics.\n{error}") from None
    found, remarks = findings(forests), warnings(forests)
    counts = Counter(finding.effect for finding in found)
    if json:
        print_json({"loads": True, "error": None, "findings": list(map(asdict, found)), "warnings": remarks})
    else:
        tally = {
            "obeyed": count_leaves(forests) - len(found) + counts[Effect.CLAMPED],
            f'say "{OWN_CHOICE}"': counts[Effect.DEFERRED],
            "ignored": counts[Effect.IGNORED],
            "would stop the application": counts[Effect.CRASH],
        }
        parts = "; ".join(f"{number:,} {what}" for what, number in tally.items() if number)
        print_text(f"ACL would load {file}. Leaves: {parts or 'none'}.")
        if clamped := counts[Effect.CLAMPED]:
            print_text(f"Clamped on small shapes, which is normal: {count(clamped, 'leaf', 'leaves')}.")
        listed = [f for f in found if f.ip in ACL_IPS]  # one warning covers all the leaves of another ip
        for f in (f for effect in (Effect.CRASH, Effect.IGNORED) for f in listed if f.effect is effect):
            print_text(f"{file}: line {f.line}: {f.effect}: {f.ip} {f.dtype} {f.leaf}: {f.reason}")
        for remark in remarks:
            warn(remark)
    if counts[Effect.CRASH]:
        raise MlgoError(f"ACL would crash on {file}: mend the leaves marked `crash`, or train with --for acl")
    next_step(f"mlgo predict {shlex.quote(str(file))} M N K")
