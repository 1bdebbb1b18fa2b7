"""The commands for users of ACL and Arm NN: `check`, `compare`, `agent` and `gemm-tuner`."""

from __future__ import annotations

import shlex
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from mlgo import options
from mlgo.acl.check import Effect
from mlgo.cli.terminal import Printer, next_step, print_json, print_table, print_text, warn
from mlgo.cli.trees import compare_trees
from mlgo.errors import MlgoError
from mlgo.files import holds_trees
from mlgo.gemm.ip import ACL_IPS
from mlgo.text import OWN_CHOICE, count, duration, first_few, percent, ratio

if TYPE_CHECKING:
    from mlgo.shapes.armnn.comparison import Breakdown, Change, Comparison
    from mlgo.workflows.tools import Check

_NAMED = 10  # layers that got slower


def check(
    file: Annotated[Path, Argument(metavar="FILE.mlgo", help="The DotMLGO file.", show_default=False)],
    json: options.Json = False,
) -> None:
    """Say whether ACL would load a file, and which leaves it would ignore, clamp or crash on.

    The exit code is 1 if ACL would reject the file or crash on a leaf.

    Example: mlgo check heuristics.mlgo
    """
    from mlgo.workflows.tools import check

    checked = check(file)
    if json:
        findings = list(map(asdict, checked.findings))
        print_json(
            {
                "loads": not checked.error,
                "error": checked.error,
                "findings": findings,
                "warnings": checked.warnings,
            }
        )
    if checked.error:
        raise MlgoError(f"ACL would reject the whole file, and use its own heuristics.\n{checked.error}")
    if not json:
        _print_check(file, checked)
    if any(finding.effect is Effect.CRASH for finding in checked.findings):
        raise MlgoError(f"ACL would crash on {file}: mend the leaves marked `crash`, or train with --for acl")
    next_step(f"mlgo predict {shlex.quote(str(file))} M N K")


def compare(
    before: Annotated[
        str,
        Argument(metavar="OLD", help="A .mlgo file or a model; or an Arm NN profile taken without the file."),
    ],
    after: Annotated[
        str | None, Argument(metavar="[NEW]", help="Another such file; or a profile taken with the file.")
    ] = None,
    shapes: options.ShapeOptions = options.ShapeOptions(),  # noqa: B008
    json: options.Json = False,
) -> None:
    """List the layers for which two files choose differently. Or compare two Arm NN profiles, layer by layer.

    Two files are compared on each SOURCE, or else on their own networks, and no device is touched. Given one
    profile, it shows what share of the time a .mlgo file can touch.

    Example: mlgo compare old.mlgo heuristics.mlgo
    """
    if holds_trees(before) or (after and holds_trees(after)):
        if after is None:
            raise MlgoError(f"name a second file to compare {before} with")
        compare_trees(Path(before), Path(after), shapes, json=json)
        return
    if shapes != options.ShapeOptions():
        raise MlgoError(
            "a SOURCE and its flags are for two .mlgo files or models: a profile has its own layers"
        )

    from mlgo.shapes.armnn.comparison import Breakdown
    from mlgo.workflows.tools import compare

    if isinstance(found := compare(before, after), Breakdown):
        _print_breakdown(found, json=json)
    else:
        _print_comparison(found, json=json)


def agent(
    acl: Annotated[str, Option("--acl", metavar="DIR", help="An installation of ACL, built for the device.")],
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The program to write.")] = Path(
        "mlgo-agent"
    ),
) -> None:
    """Compile the agent that times ACL, with $CXX, for a device that has no compiler.

    For a phone, set CXX="aarch64-linux-android30-clang++ -static-libstdc++". CXXFLAGS and LDFLAGS are used
    too. Where the device has a compiler, `--acl DIR` does this by itself.

    Example: mlgo agent --acl ComputeLibrary
    """
    from mlgo.workflows.tools import agent

    libraries = [f"{shlex.quote(library)}*" for library in agent(acl, output)]
    needed = f", with {' and '.join(libraries)} beside it" if libraries else ""
    print_text(f"Wrote {output}. Copy it to a folder on the device under the name mlgo-agent{needed}.")
    folder = "/data/local/tmp/mlgo"
    pushes = [f"adb push {shlex.quote(str(output))} {folder}/mlgo-agent"]
    pushes += [f"adb push {' '.join(libraries)} {folder}"] if libraries else []
    next_step("; ".join([*pushes, f"mlgo tune NETWORK --acl {folder} --adb SERIAL"]))


def gemm_tuner(
    results: Annotated[
        Path, Option("-b", "--benchmark_results", metavar="DIR", help="The folder of benchmark files.")
    ],
    output: Annotated[
        Path | None, Option("-o", "--output_dir", metavar="DIR", help="Save the near-best configs here.")
    ] = None,
    tolerance: Annotated[
        float,
        Option("-t", "--tolerance", metavar="MS", help="A config this close to the fastest gets a vote."),
    ] = 0.01,
    debug: Annotated[bool, Option("-D", "--debug", help="Print every vote, and save every record.")] = False,
    layout: Annotated[
        Literal["json", "csv"], Option("--format", help="Today's JSON files, or 19.11's CSVs.")
    ] = "json",
    method: Annotated[
        Literal["mean", "min"], Option("--method", help="How a file's iterations give one time.")
    ] = "mean",
) -> None:
    """Find the most-voted config of each strategy, as Arm's GemmTuner.py does.

    Example: mlgo gemm-tuner -b results/ -o best/ -t 0.05
    """
    from mlgo.acl.gemm_tuner import NAMES, spell
    from mlgo.workflows.tools import gemm_tuner

    votes = gemm_tuner(
        results,
        output,
        Printer(),
        tolerance_ms=tolerance,
        minimum=method == "min",
        as_csv=layout == "csv",
        save_all=debug,
    )
    print_text(f"Results: {votes.results:,}. Rejected or failed, and left out: {votes.failures:,}.\n")
    if debug:
        rows = [(NAMES[poll.strategy], spell(config), n) for poll in votes.polls for config, n in poll.votes]
        print_table(("strategy", "config", "votes"), rows, align="<<>")
        print()
    print_table(
        ("strategy", "shapes", "best config", "votes", "std"),
        [
            (NAMES[p.strategy], p.shapes, spell(p.votes[0][0]), p.votes[0][1], p.deviation)
            for p in votes.polls
        ],
        align="<><>",
    )
    if output:
        print_text(f"\nWrote {', '.join(votes.written)} in {output}.")
    next_step(f"mlgo import {shlex.quote(str(results))} --ip NAME, to train a .mlgo file on these timings")


def _print_check(file: Path, checked: Check) -> None:
    counts = Counter(finding.effect for finding in checked.findings)
    tally = {
        "obeyed": checked.leaves - len(checked.findings) + counts[Effect.CLAMPED],
        f'say "{OWN_CHOICE}"': counts[Effect.DEFERRED],
        "ignored": counts[Effect.IGNORED],
        "would stop the application": counts[Effect.CRASH],
    }
    parts = "; ".join(f"{number:,} {what}" for what, number in tally.items() if number)
    print_text(f"ACL would load {file}. Leaves: {parts or 'none'}.")
    if clamped := counts[Effect.CLAMPED]:
        print_text(f"Clamped on small shapes, which is normal: {count(clamped, 'leaf', 'leaves')}.")
    # One warning covers all the leaves of another ip.
    listed = [f for f in checked.findings if f.ip in ACL_IPS]
    for f in (f for effect in (Effect.CRASH, Effect.IGNORED) for f in listed if f.effect is effect):
        print_text(f"{file}: line {f.line}: {f.effect}: {f.ip} {f.dtype} {f.leaf}: {f.reason}")
    for warning in checked.warnings:
        warn(warning)


def _print_breakdown(breakdown: Breakdown, *, json: bool) -> None:
    total_us, tunable_us = breakdown.total_us, breakdown.tunable_us
    if json:
        print_json(
            {
                "clock": breakdown.clock,
                "layers": [asdict(layer) | {"tunable_us": layer.tunable_us} for layer in breakdown.layers],
                "kernels": list(map(asdict, breakdown.kernels)),
                "total_us": total_us,
                "tunable_us": tunable_us,
                "tunable_share": None if tunable_us is None else tunable_us / total_us,
                "verdict": _breakdown_verdict(breakdown),
            }
        )
    else:
        _print_tables(breakdown)
        print(f"\nMedians by {breakdown.clock}, without the first inference where there are several.")
        print_text("\n".join(_breakdown_verdict(breakdown)))
    for caveat in breakdown.caveats:
        warn(caveat)
    if tunable_us:
        next_step("mlgo tune NETWORK --acl DIR, then mlgo compare with a second profile, taken with the file")


def _print_tables(breakdown: Breakdown) -> None:
    def times(time_us: float) -> tuple[str, str]:
        return f"{time_us:.1f}", f"{time_us / breakdown.total_us:.1%}"

    layers = [
        (
            layer.name,
            *times(layer.time_us),
            f"{layer.tunable_us:.1f}" if layer.tunable_us else "",
            layer.kernels[0].name if layer.kernels else "",
        )
        for layer in breakdown.layers
    ]
    total = (
        "total",
        *times(breakdown.total_us),
        f"{breakdown.tunable_us:.1f}" if breakdown.tunable_us else "",
        "",
    )
    print_table(("layer", "us", "share", "tunable us", "slowest kernel"), [*layers, total], align="<>>>")
    if breakdown.kernels:
        print()
        kernels = (
            (k.name, k.launches, *times(k.time_us), "yes" if k.tunable else "") for k in breakdown.kernels
        )
        print_table(("kernel", "launches", "us", "share", "tunable"), kernels, align="<>>>")


def _breakdown_verdict(breakdown: Breakdown) -> list[str]:
    from mlgo.shapes.armnn.profile import HOW_TO_TIME

    total_us, tunable_us = breakdown.total_us, breakdown.tunable_us
    if tunable_us is None:
        return [
            "The share that a .mlgo file can touch is not known. The profile has no times for the GPU's "
            f"kernels, and the wall clock covers only enqueuing them: {HOW_TO_TIME}."
        ]
    if not tunable_us:
        cause = "no layer ran a GEMM kernel that it chooses" if breakdown.on_gpu else "no layer ran on GpuAcc"
        return [f"A .mlgo file can touch 0 % of the time: {cause}."]
    layers = count(sum(layer.tunable_us > 0 for layer in breakdown.layers), "layer")
    return [
        f"A .mlgo file can touch {percent(tunable_us / total_us)} of the time: the GEMM kernels of {layers}, "
        f"{duration(tunable_us)} of {duration(total_us)}.",
        f"Were those twice as fast, the network would gain {ratio(total_us / (total_us - tunable_us / 2))}.",
    ]


def _print_comparison(comparison: Comparison, *, json: bool) -> None:
    verdict = _comparison_verdict(comparison)
    if json:
        times = "name", "before_us", "after_us", "speedup", "outcome"
        fields = *times, "kernels_changed", "before_kernels", "after_kernels"
        print_json(
            {
                "clock": comparison.clock,
                "layers": [{key: getattr(layer, key) for key in fields} for layer in comparison.layers],
                "total": {key: getattr(comparison.total, key) for key in times},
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


def _comparison_verdict(comparison: Comparison) -> list[str]:
    layers, total = comparison.layers, comparison.total
    gemms = [layer for layer in layers if layer.before_kernels or layer.after_kernels]
    changed = [layer for layer in gemms if layer.kernels_changed]
    span = f"{total.before_us:,.1f} to {total.after_us:,.1f} us"
    change = f"{abs(total.after_us / total.before_us - 1):.1%}"
    lines = [
        {
            "faster": f"The network is faster: it takes {change} less time, {span}.",
            "slower": f"The network is SLOWER: it takes {change} more time, {span}.",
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


def _row(change: Change) -> tuple[str, ...]:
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
