"""Call `install()`, before or after your kernels are imported, and they take their configs from the trees.

No config is timed. A kernel that was not tuned is left alone. One that has changed, runs on another GPU, or
meets a flag that was never seen goes back to Triton's own tuning, with a warning.
"""

import gc
import hashlib
import inspect
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

TUNING = "MLGO_TRITON_SOCKET"  # a variable that is set while mlgo tunes the program

_TREES: dict[str, Any] = {}  # by a kernel's name, version, GPU and data types, which spaces join
_kernels: dict[str, Any] = {}  # those that take picks, by their ids
_versions: dict[str, str] = {}
_warned: set[str] = set()
_installed = False


def install() -> None:
    """Give the trees' configs to every kernel that has one."""
    global _installed
    if _installed or os.getenv(TUNING):
        return
    _installed, were_defined = True, "triton" in sys.modules
    from triton.runtime.autotuner import Autotuner

    after_each_autotuner(Autotuner, _adopt)
    for found in gc.get_objects() if were_defined else ():
        if issubclass(type(found), Autotuner):
            _adopt(found)


def after_each_autotuner(autotuner: Any, adopt: Callable[[Any], None]) -> None:
    """Call `adopt` on each new kernel, but for the copies that torch.compile makes of one."""
    initialise = autotuner.__init__

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:  # noqa: N807
        initialise(self, *args, **kwargs)
        caller: Any = sys._getframe(1)
        while caller.f_back and caller.f_code.co_name in ("__init__", "decorator"):
            caller = caller.f_back
        if caller.f_globals.get("__name__") != "torch._higher_order_ops.triton_kernel_wrap":
            adopt(self)

    autotuner.__init__ = __init__


def skip_lone_configs(kernel: Any, prune: Callable[[dict[str, Any]], Sequence[Any]]) -> None:
    """Prune with `prune`, and time nothing if that leaves one config. Triton does so itself only from 3.8.

    A config that is left twice counts as tuned, so `reset_to_zero` takes effect as it would have.
    """
    bench, check_disk_cache, is_alone = kernel._bench, kernel.check_disk_cache, False

    def prune_configs(kwargs: dict[str, Any]) -> Sequence[Any]:
        nonlocal is_alone
        configs = list(prune(kwargs))
        is_alone = all(config is configs[0] for config in configs)
        return configs

    def bench_unless_alone(*args: Any, **kwargs: Any) -> Any:
        return [0.0, 0.0, 0.0] if is_alone else bench(*args, **kwargs)

    def check_unless_alone(key: Any, configs: Any, benchmark: Callable[[], None]) -> Any:
        return benchmark() if is_alone else check_disk_cache(key, configs, benchmark)

    kernel.prune_configs, kernel._bench = prune_configs, bench_unless_alone
    kernel.check_disk_cache = check_unless_alone


def version_of(kernel: Any) -> str:
    """A digest of a kernel's keys, its configs and its code, with the functions that it calls."""
    functions = [kernel.base_fn]
    parts: list[Any] = [key_names(kernel), [sorted(fields_of(config).items()) for config in kernel.configs]]
    for function in functions:
        code = re.sub(r"#.*", "", inspect.getsource(function))
        lines = code[code.index("def ") :].splitlines()
        parts.append([re.sub(r"(?<=\S)\s+", "", line) for line in lines if line.strip()])
        for name in dict.fromkeys(re.findall(r"(?<![\w.])\w+(?=\()", code)):
            called = getattr(function.__globals__.get(name), "fn", None)
            if inspect.isfunction(called) and called not in functions and called.__module__[:7] != "triton.":
                functions.append(called)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def gpu_name() -> str:
    torch = sys.modules.get("torch")
    if os.getenv("TRITON_INTERPRET") == "1" or not (torch and torch.cuda.is_available()):
        return "Triton's interpreter"
    return str(torch.cuda.get_device_name())


def ip_of(gpu: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", gpu.lower().replace("'s", "")))


def key_names(kernel: Any) -> list[str]:
    return [name for name in dict.fromkeys(kernel.keys or ()) if name in kernel.arg_names]


def cache_key(kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, ...]:
    """The key under which Triton keeps a call's config."""
    given = {**dict(zip(kernel.arg_names, args, strict=False)), **kwargs}
    given = {name: value for name, value in given.items() if name in kernel.arg_names}
    dtypes = [str(value.dtype) for value in given.values() if hasattr(value, "dtype")]
    return (*(given[name] for name in kernel.keys or () if name in given), *dtypes)


def dtype_word(dtypes: Sequence[str]) -> str:
    """One word for the types of a call's tensors, such as `f16-f32`."""
    words = [dtype.split(".")[-1].lower().replace("float", "f") for dtype in dtypes]
    return "-".join([word for place, word in enumerate(words) if word not in words[:place]])[:40] or "none"


def dtype_of(arg_names: Sequence[str], given: Mapping[str, Any]) -> str:
    values = [given[name] for name in arg_names if name in given]
    others = [x for x in values if not isinstance(x, (int, float))]  # a traced size has no `hasattr`
    return dtype_word([str(value.dtype) for value in others if hasattr(value, "dtype")])


def plain(value: Any) -> Any:
    """A key's or a config's value, as a number, a flag, a string or None."""
    if value is None or isinstance(value, (int, float, str)):
        return value
    if type(value).__name__ == "constexpr":
        return plain(value.value)
    return "tensor" if hasattr(value, "data_ptr") else str(value)


def word_of(value: Any) -> str:
    """A key's value as a word, with whatever cannot be printed as an escape."""
    return str(value).encode("unicode_escape").decode()[:200].strip() or "empty"


def fields_of(config: Any) -> dict[str, Any]:
    return {name: plain(value) for name, value in config.all_kwargs().items()}


def _adopt(kernel: Any) -> None:
    name, identity = kernel.base_fn.__name__, str(id(kernel))
    if len(kernel.configs) < 2 or not any(tree.startswith(f"{name} ") for tree in _TREES):
        return
    from triton.runtime.errors import OutOfResources

    _kernels[identity] = kernel
    own_pruner, keys, arg_names = kernel.early_config_prune, key_names(kernel), kernel.arg_names
    too_large: list[Any] = []  # the configs that this call has found the GPU unable to hold

    def prune(configs: Sequence[Any], named_args: Mapping[str, Any], **kwargs: Any) -> Sequence[Any]:
        """torch.compile traces this too, so it only compares sizes, and never hashes one."""
        given = {**named_args, **kwargs}
        tree = _tree_for(identity, dtype_of(arg_names, given))
        configs = list(own_pruner(configs, named_args, **kwargs) if own_pruner else configs)
        if not tree:
            return configs
        offered = [config for config in configs if not any(config is other for other in too_large)]
        picked = _pick(tree, [plain(given.get(key)) for key in keys], offered)
        if picked is None:
            return configs
        is_eager = kwargs.get("warmup") is False
        return [picked, picked] if is_eager and len(configs) > 1 else [picked]

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            while True:
                try:
                    return type(kernel).run(kernel, *args, **kwargs)
                except OutOfResources:  # which comes before anything has run
                    if any(kernel.best_config is other for other in too_large):
                        raise
                    too_large.append(kernel.best_config)
                    kernel.cache.pop(cache_key(kernel, args, kwargs), None)
        finally:
            too_large.clear()

    kernel.early_config_prune, kernel.run, kernel.best_config = prune, run, None
    skip_lone_configs(kernel, kernel.prune_configs)


def _pick(tree: str, values: Sequence[Any], offered: Sequence[Any]) -> Any:
    """The best of the configs that are `offered`; None if the tree has nothing to say."""
    kinds, configs, rank, guards, last_resorts = _TREES[tree]
    shape = [
        word_of(value) if kind is str else value for kind, value in zip(kinds, values or [0], strict=False)
    ]
    is_known = len(shape) == len(kinds) and all(
        isinstance(value, kind) and isinstance(value, bool) == (kind is bool)
        for kind, value in zip(kinds, shape, strict=False)
    )
    pin, ranking = rank(*shape) if is_known else (None, ())
    if not ranking:
        _warn(f"{tree.split()[0]} has a flag or word in its key that it was not tuned for")
        return None
    fields = [fields_of(config) for config in offered]
    for index in _in_order(pin, ranking, guards, last_resorts, shape):
        wanted, found = configs[index], None
        for place, own in enumerate(fields):  # torch.compile adds the results of heuristics to a config
            if all(own.get(name) == wanted[name] for name in wanted) and (
                found is None or len(own) < len(fields[found])
            ):
                found = place
        if found is not None:
            return offered[found]
    _warn(f"none of the tuned configs of {tree.split()[0]} can run some call")
    return None


def _in_order(pin: Any, ranking: Any, guards: Any, last_resorts: Any, shape: Any) -> Iterator[int]:
    if pin is not None:
        yield pin
    for index in ranking:
        if index not in guards or guards[index](*shape, None):
            yield index
    yield from last_resorts


def _tree_for(identity: str, dtype: str) -> str:
    """The key of a kernel's tree, or else an empty string. Timings that were imported name no version."""
    kernel, gpu = _kernels[identity], gpu_name()
    if identity not in _versions:
        _versions[identity] = version_of(kernel)
    name, versions, ip = kernel.base_fn.__name__, (_versions[identity], "any"), ip_of(gpu)
    trees = [words for words in map(str.split, _TREES) if words[2] == ip]
    own = {words[3]: " ".join(words) for words in trees if words[0] == name and words[1] in versions}
    if not trees:
        _warn(f"there are no picks for {gpu}")
    elif not own:
        is_tuned = any(words[0] == name for words in trees)
        _warn(f"{name} has changed since it was tuned" if is_tuned else f"{name} was not tuned on {gpu}")
    elif dtype not in own:
        _warn(f"{name} was not tuned for {dtype}")
    return own.get(dtype, "")


def _warn(cause: str) -> bool:
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(f"{cause}, so Triton tunes by itself. Run `mlgo tune --triton` again.", stacklevel=1)
    return True


# As `torch.compiler.assume_constant_result` marks them: these are called while tracing, and not traced.
vars(_tree_for)["_dynamo_marked_constant"] = vars(_warn)["_dynamo_marked_constant"] = True
