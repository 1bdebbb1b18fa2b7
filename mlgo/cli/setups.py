"""`--setup`: which of a store's setups a command reads."""

from mlgo.cli.output import note
from mlgo.errors import MlgoError
from mlgo.timings.store import Store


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
