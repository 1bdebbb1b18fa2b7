"""What ACL v52.3.0 does with an answer: run it, fall back without a word, or stop the application."""

from dataclasses import replace

from mlgo.gemm.config import Config, Strategy, config_obstacle


def strategies(dtype: str) -> tuple[Strategy, ...]:
    """The answers of a strategy tree that ACL takes. These alone have their config trees read."""
    return Strategy.RESHAPED_ONLY_RHS, Strategy.NATIVE if dtype == "qasymm8" else Strategy.RESHAPED


def obeyed(config: Config, dtype: str) -> bool:
    """Whether ACL runs just this answer when both trees give it, and cannot crash on it."""
    return config.strategy in strategies(dtype) and safe(config, dtype)


def safe(config: Config, dtype: str) -> bool:
    """Whether `config` may stand as a leaf of its strategy's config tree."""
    return not config_obstacle(config, dtype) and not crash(config, dtype)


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
