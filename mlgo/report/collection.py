"""What went wrong in a collection, in words."""

from collections import Counter
from collections.abc import Iterator

from mlgo.collect.progress import Summary
from mlgo.store.records import Failure
from mlgo.text import count

_LISTED = 5


def collection_warnings(summary: Summary) -> Iterator[str]:
    for problem, reason in list(summary.skipped.items())[:_LISTED]:
        yield f"skipped {problem}: {reason}"
    if len(summary.skipped) > _LISTED:
        yield f"skipped {count(len(summary.skipped) - _LISTED, 'more problem')}"
    if summary.measured and not (summary.timed or summary.complete):
        yield "no problem has a time yet: give a larger --budget, or smaller problems"
    failures = [(cell, cell.result) for cell in summary.failures if isinstance(cell.result, Failure)]
    for fault, number in Counter(failure.fault for _, failure in failures).most_common():
        cell, failure = next(pair for pair in failures if pair[1].fault is fault)
        detail = f": {failure.detail.splitlines()[0][:300]}" if failure.detail else ""
        yield f"{count(number, 'cell')} {fault}, first {cell.candidate} on {cell.problem}{detail}"
