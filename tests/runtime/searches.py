"""Tuning files that hold a search which never ran, and a look at those that did."""

import math
from dataclasses import replace
from pathlib import Path

from mlgo import Problem
from mlgo.opencl.discovery import describe, find_device
from mlgo.opencl.plan import setup_of
from mlgo.store.records import SearchResult
from mlgo.store.store import Store

CUBE = Problem(64, 64, 64)
CONFIG = "reshaped-only-rhs[4 8 4 1 0 0 0]"


def remembered(path, problem=CUBE, *, config=CONFIG, launch=None, level="rapid", cut_at=None, **setup):
    """Record a search. `cut_at` is the budget that ended it, and `setup` how its setup differed from ours."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Store(path, write=True) as store:
        number = store.register(replace(setup_of(describe(find_device(None))), **setup))
        search = SearchResult(config, launch, 5.0, level, cut_at is None, cut_at or math.inf)
        store.add_search(number, problem, search)
    return Path(path)


def searches(path):
    """The searches of the setup that was tuned last."""
    with Store(path) as store:
        return store.searches(list(store.setups())[-1])
