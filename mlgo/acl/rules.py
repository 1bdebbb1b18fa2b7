"""What ACL v52.3.0 does with a config, and which of those that it obeys are worth timing."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product

from mlgo.gemm.config import Config, Level, Strategy, config_obstacle, from_leaf
from mlgo.gemm.problem import ITEM_SIZE

# The configs worth timing are defined by rule, and not fitted to a GPU. Each choice that makes up a config is
# some steps away from the usual one. A level holds the configs within so many steps in all.
_REACH = {"rapid": 1, "normal": 2, "exhaustive": 5}
# One step's operands, (m0 + n0) * k0 values, should leave a Mali's 64 registers room for the sums.
_OPERAND_BYTES = 192

# (m0, n0) -> steps. Large products want a square tile; a few rows want many small work-items.
_TILES = {
    Strategy.RESHAPED_ONLY_RHS: {
        **{(4, 4): 0, (1, 2): 0, (2, 4): 1, (2, 2): 1, (1, 4): 1, (4, 8): 2, (8, 4): 2, (5, 4): 2},
        **{(4, 2): 2, (2, 8): 3, (1, 8): 3, (3, 4): 3, (6, 4): 3, (5, 8): 3, (8, 2): 3},
    },
    Strategy.RESHAPED: {(4, 4): 0, (8, 4): 1, (4, 8): 2, (2, 4): 2, (4, 2): 3, (2, 2): 3, (5, 4): 3},
    Strategy.NATIVE: {(4, 4): 0, (1, 4): 1, (2, 4): 1, (1, 2): 1, (5, 2): 2, (2, 8): 2, (1, 8): 2, (4, 2): 3},
}
# (v0, h0, interleaved) -> steps. Interleaving makes neighbouring work-items read neighbouring memory.
_LAYOUTS = {
    Strategy.RESHAPED_ONLY_RHS: {(1, 4, True): 0, (1, 32, True): 1, (1, 1, False): 2, (1, 0, True): 3},
    Strategy.RESHAPED: {(4, 2, True): 0, (2, 2, False): 1, (16, 16, True): 2},
    Strategy.NATIVE: {(1, 1, False): 0},
}


def strategies(dtype: str) -> tuple[Strategy, ...]:
    """The answers of a strategy tree that ACL takes. These alone have their config trees read."""
    return Strategy.RESHAPED_ONLY_RHS, Strategy.NATIVE if dtype == "qasymm8" else Strategy.RESHAPED


def obeyed(config: Config, dtype: str) -> bool:
    """Whether ACL runs just this answer when both trees give it, and cannot crash on it."""
    is_safe = not config_obstacle(config, dtype) and not crash(config, dtype)
    return config.strategy in strategies(dtype) and is_safe


def crash(config: Config, dtype: str) -> str | None:
    """How this leaf gets past ACL's validation and stops the application, or None."""
    if config.strategy not in strategies(dtype):
        return None
    if not (config.m0 and config.n0):
        return f"{'n0' if config.m0 else 'm0'} is 0, and ACL divides by it before it validates"
    overlooked = _overlooked(config, dtype)
    # Any other obstacle is caught first, and ACL then falls back on its own config.
    if config_obstacle(replace(config, **dict.fromkeys(overlooked, 4)), dtype):  # type: ignore[arg-type]
        return None
    if dtype == "qasymm8" and config.strategy is Strategy.RESHAPED_ONLY_RHS and not config.transpose_rhs:
        return "ACL has no quantized kernel for transpose_rhs = 0, and throws when it looks for one"
    sizes = " and ".join(f"{name} = {getattr(config, name)}" for name in overlooked)
    return f"ACL's validation lets {sizes} through, and the kernel then fails to build" if sizes else None


def _overlooked(config: Config, dtype: str) -> list[str]:
    """The block sizes that are invalid, but pass ACL's test for a power of two."""
    if config.strategy is Strategy.NATIVE:
        missed = {"n0": config.n0 > 16 and config.n0.bit_count() == 1, "k0": config.k0 == 0}
    elif config.strategy is Strategy.RESHAPED or dtype == "qasymm8":
        missed = {
            "n0": config.n0 == 1 and dtype != "qasymm8",
            "k0": config.k0 == 1 and not config.transpose_rhs,
        }
    else:
        missed = {}
    return [name for name, found in missed.items() if found]


def candidates(dtype: str, level: Level, *, images: bool) -> list[Config]:
    """The obeyed configs of a level, most promising first. Each level begins with the level below."""
    within = (config for steps, config in _ranked(dtype) if steps <= _REACH[level])
    return [config for config in within if images or not config.export_cl_image]


@cache
def _ranked(dtype: str) -> list[tuple[int, Config]]:
    return sorted((pair for pair in _grid(dtype) if obeyed(pair[1], dtype)), key=lambda pair: pair[0])


def _grid(dtype: str) -> Iterator[tuple[int, Config]]:
    for strategy, tiles in _TILES.items():
        packs = strategy is not Strategy.NATIVE
        flags = (False, True) if packs else (False,)
        for (m0, n0), (v0, h0, interleaved) in product(tiles, _LAYOUTS[strategy]):
            depths = _depths(m0, n0, dtype)
            for k0, flipped, image in product(depths, flags, flags):
                steps = tiles[m0, n0] + _LAYOUTS[strategy][v0, h0, interleaved] + depths[k0] + flipped + image
                config = Config(
                    *(strategy, m0, n0, k0),
                    v0=v0,
                    h0=h0,
                    interleave_lhs=interleaved and strategy is Strategy.RESHAPED,
                    interleave_rhs=interleaved,
                    transpose_rhs=packs and not flipped,
                    export_cl_image=image,
                )
                yield steps, config


def _depths(m0: int, n0: int, dtype: str) -> dict[int, int]:
    """The steps of each k0, counted from the deepest whose operands fit."""
    fitting = (k0 for k0 in (16, 8, 4) if (m0 + n0) * k0 * ITEM_SIZE[dtype] <= _OPERAND_BYTES)
    usual = next(fitting, 4)
    return {k0: 2 * abs(k0.bit_length() - usual.bit_length()) for k0 in (2, 4, 8, 16)}


def neighbours(own: Config, dtype: str, *, images: bool) -> list[Config]:
    """The obeyed configs one step from ACL's own choice, the likeliest first.

    ACL sets v0 and h0 by the shape. Here they are rounded, so that problems have neighbours in common.
    """
    strategy = own.strategy if own.strategy in strategies(dtype) else Strategy.RESHAPED_ONLY_RHS
    (other,) = set(strategies(dtype)) - {strategy}
    centre = _as(strategy, replace(own, v0=_rounded(own.v0), h0=_rounded(own.h0)))
    steps = (
        replace(centre, n0=2 * centre.n0),
        replace(centre, m0=min(2 * centre.m0, 8)),
        replace(centre, transpose_rhs=not centre.transpose_rhs),
        replace(centre, export_cl_image=not centre.export_cl_image),
        replace(centre, k0=2 * centre.k0),
        replace(centre, k0=centre.k0 // 2),
        replace(centre, strategy=other, m0=max(centre.m0, 2), transpose_rhs=True),
        replace(centre, m0=centre.m0 // 2),
        replace(centre, n0=centre.n0 // 2),
        replace(centre, h0=4 if centre.h0 != 4 else 16),
    )
    found = dict.fromkeys(_as(step.strategy, step) for step in steps)
    return [c for c in found if c != centre and obeyed(c, dtype) and (images or not c.export_cl_image)]


def _as(strategy: Strategy, config: Config) -> Config:
    """`config` under another strategy, less the fields that `strategy` lacks."""
    return from_leaf(strategy, replace(config, strategy=strategy).leaf)


def _rounded(blocks: int) -> int:
    return 1 if blocks == 1 else 4 if blocks <= 8 else 16
