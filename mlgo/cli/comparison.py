"""What `mlgo compare` prints of two profiles."""

from typing import TYPE_CHECKING

from mlgo.cli.output import next_step, print_json, print_table, warn
from mlgo.text import count, first_few

if TYPE_CHECKING:
    from mlgo.shapes.armnn.comparison import Change, Comparison

_NAMED = 10  # layers that got slower


def print_comparison(comparison: "Comparison", *, json: bool) -> None:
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
        next_step("mlgo tune NETWORK --acl DIR, which times ACL's own kernels")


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
    unchanged = [layer for layer in layers if not layer.kernels_changed]
    for cause, group in ("The file", changed), ("With unchanged kernels, something else", unchanged):
        if slower := [layer for layer in group if layer.outcome == "slower"]:
            names = [f"{layer.name!r} (+{layer.after_us / layer.before_us - 1:.0%})" for layer in slower]
            lines.append(f"{cause} made {count(len(slower), 'layer')} slower: {first_few(names, _NAMED)}.")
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
