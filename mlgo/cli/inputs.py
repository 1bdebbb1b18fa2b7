"""The stores, tables and models that commands read. Each reader is imported only when it is needed."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mlgo.cli.output import note, warn
from mlgo.errors import MlgoError

if TYPE_CHECKING:
    from mlgo.store.records import Table
    from mlgo.store.store import Store
    from mlgo.trees.entry import Entry


def choose_setup(store: Store, wanted: int | None) -> int:
    """`wanted`, or else the setup last collected. Where there are several, they are listed."""
    setups, path = store.setups(), store.database.path
    listing = "\n".join(f"  {number}: {setup}" for number, setup in sorted(setups.items()))
    if not setups:
        raise MlgoError(f"{path} is empty: run `mlgo collect` or `mlgo import` first")
    if wanted is not None and wanted not in setups:
        raise MlgoError(f"--setup {wanted}: {path} has only these setups:\n{listing}")
    chosen = list(setups)[-1] if wanted is None else wanted
    if wanted is None and len(setups) > 1:
        note(f"{path} holds several setups; using {chosen}, the last collected (--setup chooses):\n{listing}")
    return chosen


def load_tables(paths: Sequence[Path]) -> Table:
    from mlgo.tables.timings import read_table

    table, remarks = read_table(paths)
    for remark in remarks:
        warn(remark)
    return table


def load_store(path: Path, setup: int | None) -> Table:
    from mlgo.store.store import Store

    with Store(path) as store:
        return store.table_with_noise(choose_setup(store, setup))


def load_model(path: Path) -> list[Entry]:
    from mlgo.trees.model import read_model

    if not path.exists():
        raise MlgoError(f"there is no model {path}: run `mlgo train` first, or name one with --model")
    return read_model(path)
