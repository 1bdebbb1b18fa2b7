"""Python imports this at start-up. It waits for the program to import Triton."""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any


class _Watcher:
    def find_spec(self, name: str, path: Any, target: object = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == "triton.runtime.autotuner" else None
        if spec:
            load = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                load(module)
                import_module("_mlgo_guest.capture").install(module.Autotuner)

            spec.loader.exec_module = exec_module
        return spec  # type: ignore[no-any-return]


def _run_the_one_that_this_hides() -> None:
    others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if (spec := PathFinder.find_spec("sitecustomize", others)) and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Watcher())
    _run_the_one_that_this_hides()
