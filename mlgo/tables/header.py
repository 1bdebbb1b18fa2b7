"""Which of our columns each heading of a table stands for."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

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
    "time_us": "us usec timeusec microseconds timemicroseconds latencyus durationus runtimeus",
}
VAGUE = frozenset({"precision", "type"})  # may head data types, or such words as `conv` and `high`


@dataclass(frozen=True, slots=True)
class Columns:
    kind: str  # what to call the table in a message
    names: tuple[str, ...]
    required: tuple[str, ...]
    headerless: tuple[str, ...] = ()  # the order in a file that has no header, if one may lack it

    def name(self, headings: Sequence[str], ignoring: Collection[str] = ()) -> list[str]:
        """Our name for each heading that has one. The others stay as they are."""
        keys = [heading_key(heading) for heading in headings]
        ours = {}
        for name in self.names:
            spellings = (heading_key(name), *_OTHER_NAMES.get(name, "").split())
            if found := next((key for key in spellings if key in keys and key not in ignoring), None):
                ours[found] = name
        return [ours.get(key, heading.strip()) for key, heading in zip(keys, headings, strict=True)]


def heading_key(heading: str) -> str:
    """`Time (µs)` is `timeus`."""
    return re.sub(r"[\W_]", "", re.sub("[µμ]", "u", heading.lower()))
