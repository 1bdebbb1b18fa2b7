"""The columns of a table, and the other names and units that their headings may have."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from unicodedata import normalize

from mlgo.gemm.keys import sizes_among

# In lower case and with no punctuation. Of several in one header, the earliest here is taken.
_OTHER_NAMES = {
    "m": "sizem msize dimm mdim gemmm mrows",
    "n": "sizen nsize dimn ndim gemmn ncols ncolumns",
    "k": "sizek ksize dimk kdim gemmk kdepth kinner",
    "b": "batchcount batches numbatches nbatches nbatch batch batchsize bsz bbatch",
    "dtype": "datatype atype adtype dtypea inputdtype inputtype indtype intype elementtype precision type",
    "count": "counts calls callcount numcalls ncalls invocations occurrences instances",
    "name": "names layername layer layers label opname nodename op operator",
    "candidate": "config configuration variant kernel kernelname",
    "status": "outcome",
    "correct": "iscorrect passed verified verification",
}
_MICROSECONDS = {
    spelling: factor
    for factor, spellings in {
        1.0: "us usec usecs microsecond microseconds",
        1e3: "ms msec msecs millisecond milliseconds",
        1e-3: "ns nsec nsecs nanosecond nanoseconds",
        1e6: "s sec secs second seconds",
    }.items()
    for spelling in spellings.split()
}
_STATISTICS = "median", "med", "p50", "mean", "avg", "average", "min", "best"
# The heading of a time is a unit, with some of these words.
_TIME_WORD = (
    rf"(?:run|time|latency|duration|elapsed|kernel|gpu|device|cuda|execution|exec|in|{'|'.join(_STATISTICS)})"
)
_TIME = re.compile(rf"({_TIME_WORD}{{0,4}}?)({'|'.join(_MICROSECONDS)})({_TIME_WORD}?)")


@dataclass(frozen=True, slots=True)
class Columns:
    """The columns of one kind of table."""

    kind: str  # what to call the table in a message
    keys: tuple[str, ...]
    others: tuple[str, ...]  # starting with dtype
    needed: tuple[str, ...] = ()  # of the others
    may_lack_header: bool = False  # and then has just a GEMM's keys

    @property
    def names(self) -> tuple[str, ...]:
        return *self.keys, *self.others

    @property
    def sizes(self) -> tuple[str, ...]:
        return sizes_among(self.keys)

    @property
    def required(self) -> tuple[str, ...]:
        return *(name for name in self.keys if name != "b" or not self.sizes), *self.needed

    def name(self, headings: Sequence[str], ignoring: Collection[str] = ()) -> list[str]:
        """Our name for each heading that has one. The others stay as they are."""
        found = [heading_key(heading) for heading in headings]
        ours = {heading_key(name): name for name in (*self.keys, *self.needed) if heading_key(name) in found}
        for name in (*self.sizes, *self.others):
            others = _times_among(headings) if name == "time_us" else _OTHER_NAMES.get(name, "").split()
            spellings = (heading_key(name), *others)
            free = (x for x in spellings if x in found and x not in ignoring and ours.get(x, name) == name)
            if spelling := next(free, None):
                ours[spelling] = name
        return [ours.get(key, heading.strip()) for key, heading in zip(found, headings, strict=True)]


def heading_key(heading: str) -> str:
    """A heading in lower case and with no punctuation: `Time (µs)` is `timeus`."""
    return re.sub(r"[\W_]", "", normalize("NFKC", heading).lower().replace("μ", "u"))


def unit_of(heading: str) -> float | None:
    """The microseconds in a heading's unit, if it is that of a time. `times` and `s` are other words."""
    match = _TIME.fullmatch(heading_key(heading))
    if not match or (match[2] == "s" and not (match[1] and re.search(r"(?i:[\W_]s)\W*$|[a-z]S$", heading))):
        return None
    return _MICROSECONDS[match[2]]


def _times_among(headings: Sequence[str]) -> list[str]:
    """The likeliest first. A bare unit comes last, since `NS` may as well be a number of stages."""

    def place(key: str) -> tuple[bool, int]:
        return key in _MICROSECONDS, next((i for i, word in enumerate(_STATISTICS, 1) if word in key), 0)

    return sorted((heading_key(x) for x in headings if len(x) < 60 and unit_of(x)), key=place)
