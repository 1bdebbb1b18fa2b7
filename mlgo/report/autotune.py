"""How picks did against Triton's own tuning, in words. A program has many kernels, so they share a table."""

from collections.abc import Sequence

from mlgo.store.setup import Setup
from mlgo.store.verdicts import FEWEST_KEYS, AgainstAutotune, Gain, Verdict
from mlgo.text import count, elapsed, first_few

CONFIG_S = 0.125  # that Triton's own timer spends on each config
HEADER = "kernel", "dtype", "keys", "speed against autotune's winners", "raced on"


def share(gain: Gain) -> str:
    ratio, low, high = (100 * (x or gain.ratio) for x in (gain.ratio, gain.low, gain.high))
    return f"{ratio:.1f} % ({low:.1f} to {high:.1f})"


def raced_on(found: AgainstAutotune) -> str:
    keys = count(len(found.race.problems), "key")
    return f"{keys} left out of training" if found.left_out else f"{keys} from training"


def savings(races: Sequence[AgainstAutotune]) -> str:
    keys, configs, compiled, picked = (
        sum(getattr(x, name) for x in races) for name in ("keys", "configs", "compiled", "picked")
    )
    return (
        f"The picks save {count(keys, 'pause')}, in which Triton would time {count(configs, 'config')}, for "
        f"about {elapsed(configs * CONFIG_S)}. They compile {picked:,} in place of {compiled:,}."
    )


def too_few_keys(verdicts: Sequence[Verdict]) -> list[str]:
    few = [x.network for x in verdicts if (y := x.autotune) and not y.left_out and y.keys < FEWEST_KEYS]
    advice = f"Those keys are served, and others get a guess. A tree needs {FEWEST_KEYS}."
    named = first_few(list(dict.fromkeys(few)), 3)
    return [f"Too few keys were met to learn a tree for {named}. {advice}"] if few else []


def rows(verdicts: Sequence[tuple[Setup, Verdict]]) -> list[tuple[object, ...]]:
    """Under `HEADER`. The GPU is named if there are several."""
    several = len({setup.device for setup, _ in verdicts}) > 1
    table: list[tuple[object, ...]] = []
    for setup, verdict in verdicts:
        name, found = verdict.network + f" on {setup.device}" * several, verdict.autotune
        if found and found.race.gain:
            table.append((name, verdict.dtype, found.keys, share(found.race.gain), raced_on(found)))
        else:
            table.append((name, verdict.dtype, found.keys if found else "", "not known", ""))
    return table
