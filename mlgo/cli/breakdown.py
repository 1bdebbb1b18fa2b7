"""What `mlgo compare` prints of one profile."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from mlgo.cli.output import next_step, print_json, print_table, print_text, warn
from mlgo.text import count, duration, percent, ratio

if TYPE_CHECKING:
    from mlgo.shapes.armnn.comparison import Breakdown


def print_breakdown(breakdown: "Breakdown", *, json: bool) -> None:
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
                "verdict": _verdict(breakdown),
            }
        )
    else:
        _print_tables(breakdown)
        print(f"\nMedians by {breakdown.clock}, without the first inference where there are several.")
        print_text("\n".join(_verdict(breakdown)))
    for caveat in breakdown.caveats:
        warn(caveat)
    if tunable_us:
        next_step("mlgo tune NETWORK --acl DIR, then mlgo compare with a second profile, taken with the file")


def _print_tables(breakdown: "Breakdown") -> None:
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


def _verdict(breakdown: "Breakdown") -> list[str]:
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
