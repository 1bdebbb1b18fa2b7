"""The words in which tools say how a run ended."""

from mlgo.store.records import Failure, Fault
from mlgo.tables.headings import heading_key

UNKNOWN = Failure(Fault.RUN, "its status is no word that mlgo knows for success, such as ok")
WRONG = Failure(Fault.WRONG)

_SUCCESS = (
    "ok okay success succeeded successful pass passed true yes done valid correct complete completed "
    "finished good notverified"
)
_FAULTS = {
    Fault.WRONG: "incorrect mismatch wrongresult inaccurate",
    Fault.INVALID: "skip skipped unsupported notsupported notrun invalidproblem "
    "misalignedoperand archmismatch outofresources",
    Fault.BUILD: "builderror compileerror compilefailed compilationerror compilationfailed",
    Fault.RUN: "error fail failed failure false no exception runtimeerror internal oom outofmemory",
    Fault.CRASH: "crash segfault",
    Fault.TIMEOUT: "timeout hang hung",
}
_OUTCOMES: dict[str, Failure | None] = {
    **dict.fromkeys(_SUCCESS.split()),
    **{
        word: Failure(fault)
        for fault in Fault
        for word in (heading_key(fault), *_FAULTS.get(fault, "").split())
    },
}


def failure_of(status: str, correct: str = "") -> Failure | None:
    """The failure of a row, from its status and from a column that says whether its result was right."""
    word, check = heading_key(status), heading_key(correct)
    if check in ("0", "false", "no") or _OUTCOMES.get(check) == WRONG or _OUTCOMES.get(word) == WRONG:
        return WRONG
    if status.strip() and (failure := _OUTCOMES.get(word, UNKNOWN)):
        return failure
    if check in ("fail", "failed"):
        return WRONG
    return _OUTCOMES.get(check) if check else None
