"""`mlgo compare`: what a heuristics file can do for a network, and what it did."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from mlgo import options
from mlgo.cli.breakdown import print_breakdown
from mlgo.cli.output import next_step, print_json, print_table, warn

if TYPE_CHECKING:
    from mlgo.shapes.armnn.comparison import Change, Comparison


def command(
    before: Annotated[str, Argument(metavar="PROFILE", help="An Arm NN profile taken without the file.")],
    after: Annotated[
        str | None, Argument(metavar="[AFTER]", help="One of the same network, taken with it.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Show what share of an Arm NN profile a .mlgo file can touch, or compare two, layer by layer.

    Example: mlgo compare without.txt with.txt
    """
    from mlgo.shapes.armnn.breakdown import break_down
    from mlgo.shapes.armnn.comparison import compare

    if after is None:
        print_breakdown(break_down(before), json=json)
        return
    comparison = compare(before, after)
    verdict = _verdict(comparison)
    if json:
        layers = [_times(layer) | _kernels(layer) for layer in comparison.layers]
        print_json(
            {
                "clock": comparison.clock,
                "layers": layers,
                "total": _times(comparison.total),
                "verdict": verdict,
            }
        )
    else:
        header = "layer", "before us", "after us", "speed-up", "", "GEMM kernels"
        print_table(header, map(_row, (*comparison.layers, comparison.total)), align="<>>>")
        print(f"\nMedians by {comparison.clock}, without the first inference where there are several.")
        print("\n".join(verdict))
    for caveat in comparison.caveats:
        warn(caveat)
    changed = [layer for layer in comparison.layers if layer.kernels_changed]
    if not changed:
        next_step("mlgo check heuristics.mlgo")
    elif any(layer.outcome == "slower" for layer in changed):
        next_step("mlgo tune MODEL --acl DIR, which times ACL's own kernels")


def _verdict(comparison: "Comparison") -> list[str]:
    layers, total = comparison.layers, comparison.total
    gemms = [layer for layer in layers if layer.before_kernels or layer.after_kernels]
    changed = [layer for layer in gemms if layer.kernels_changed]
    span = f"{total.before_us:,.1f} to {total.after_us:,.1f} us"
    percent = f"{abs(total.after_us / total.before_us - 1):.1%}"
    lines = [
        {
            "faster": f"The network is faster: it takes {percent} less time, {span}.",
            "slower": f"The network is SLOWER: it takes {percent} more time, {span}.",
            "same": f"The total time is the same within the noise: {span}.",
        }[total.outcome]
    ]
    if not gemms:
        lines.append(
            "Neither profile shows an OpenCL GEMM kernel, so the file had no effect that they can show."
        )
    elif not changed:
        lines.append(
            "The file had no effect that shows: no GEMM layer changed its kernels or their work sizes. "
            "Either ACL did not load it, which it does not report, or it repeats ACL's own choices."
        )
    else:
        lines.append(f"The GEMM kernels changed in {len(changed)} of {len(gemms)} GEMM layers.")
    for subject, group in ("The file made", changed), ("With unchanged kernels, something else made", layers):
        slower = [c for c in group if c.outcome == "slower" and (group is changed or not c.kernels_changed)]
        if slower:
            names = ", ".join(f"{c.name!r} (+{c.after_us / c.before_us - 1:.0%})" for c in slower[:10])
            more = f" and {len(slower) - 10} more" if slower[10:] else ""
            lines.append(f"{subject} {len(slower)} layer{'s' * (len(slower) > 1)} slower: {names}{more}.")
    return lines


def _row(change: "Change") -> tuple[str, ...]:
    before, after = (
        ", ".join(kernel for kernel in kernels if "_mm_" in kernel) or "none"
        for kernels in (change.before_kernels, change.after_kernels)
    )
    if not change.kernels_changed:
        kernels = "unchanged" if change.before_kernels else ""
    else:
        kernels = "changed: the packing" if before == after else f"changed: {before} -> {after}"
    speedup = f"{change.speedup:.2f}x" if change.speedup else "-"
    outcome = "" if change.outcome == "same" else change.outcome
    return change.name, f"{change.before_us:.1f}", f"{change.after_us:.1f}", speedup, outcome, kernels


def _times(change: "Change") -> dict[str, object]:
    return {key: getattr(change, key) for key in ("name", "before_us", "after_us", "speedup", "outcome")}


def _kernels(change: "Change") -> dict[str, object]:
    return {key: getattr(change, key) for key in ("kernels_changed", "before_kernels", "after_kernels")}
