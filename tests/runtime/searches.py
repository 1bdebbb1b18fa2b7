"""Tuning files that hold a search which never ran, and a look at those that did."""

import math
from dataclasses import replace
from pathlib import Path

from mlgo import Problem
from mlgo.opencl.discovery import describe, find_device
from mlgo.opencl.plan import setup_of
from mlgo.store.store import SearchResult, Store, add_outcome, outcomes

CUBE = Problem(64, 64, 64)
CONFIG = "reshaped-only-rhs[4 8 4 1 0 0 0]"


def remembered(path, problem=CUBE, *, config=CONFIG, launch=None, level="rapid", cut_at=None, **setup):
    """`cut_at` is the budget that ended the search. `setup` is how it differed from this device's."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with Store(path, write=True) as store:
        number = store.register(replace(setup_of(describe(find_device(None))), **setup))
        outcome = SearchResult(config, launch, 5.0, level, cut_at is None, cut_at or math.inf)
        add_outcome(store, number, problem, outcome)
    return Path(path)


def searches(path):
    """Those of the setup that was tuned last."""
    with Store(path) as store:
        return outcomes(store, list(store.setups())[-1])
