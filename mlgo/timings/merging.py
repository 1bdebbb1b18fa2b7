"""One store takes in all that another knows and it does not."""

from mlgo.timings.store import Store, problem_id, stored_problems

_BY_SETUP = "drift", "verdicts"  # tables whose first column is a setup's id
_BY_PROBLEM = "work_groups", "searches", "baselines"  # and those whose first is a problem's


def merge(store: Store, other: Store) -> int:
    """Returns the number of new cells."""
    return sum(_merge_setup(store, other, number) for number in other.setups())


def _merge_setup(store: Store, other: Store, theirs: int) -> int:
    with other.database.transaction() as sql:
        defaults = dict(sql.execute("SELECT dtype, candidate FROM defaults WHERE setup = ?", (theirs,)))
        problems = stored_problems(sql, theirs, None)
        of_setup = [
            (table, columns)
            for table in _BY_SETUP
            for _, *columns in sql.execute(f"SELECT * FROM {table} WHERE setup = ?", (theirs,))
        ]
        of_problems = [
            (table, problem, columns)
            for number, problem, _ in problems
            for table in _BY_PROBLEM
            for _, *columns in sql.execute(f"SELECT * FROM {table} WHERE problem = ?", (number,))
        ]
    with store.database.transaction(write=True) as sql:
        ours = store.register(other.setups()[theirs], defaults)
        store.set_cautions(ours, store.cautions(ours) or other.cautions(theirs))
        known = {problem for _, problem, usage in stored_problems(sql, ours, None) if usage}
        store.set_usage(ours, {p: usage for _, p, usage in problems if usage and p not in known})
        added = store.add(ours, other.cells(theirs), replace=False)
        rows = [(table, ours, *columns) for table, columns in of_setup]
        rows += ((table, problem_id(sql, ours, problem), *columns) for table, problem, columns in of_problems)
        for table, *values in rows:
            sql.execute(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(values))})", values)
    return added
