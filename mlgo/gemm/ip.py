"""Who reads a file, and the name under which it holds a device's trees."""

import re
from typing import Literal

Reader = Literal["acl", "mlgo"]
"""Whom a file is for, as `--for` spells it."""

_MIDGARDS = "t600", "t700", "t800"
ACL_IPS = frozenset(
    {
        *("g31", "g51", "g51big", "g51lit", "g52", "g52lit", "g57", "g68", "g71", "g72", "g76", "g77"),
        *("g78", "g78ae", "g310", "g510", "g610", "g615", "g620", "g710", "g715", "g720"),
        *(*_MIDGARDS, "midgard", "bifrost", "valhall"),
    }
)


# The models that ACL knew before 25.01, by the release that added them.
_KNOWN_SINCE = {
    (0, 0): (*_MIDGARDS, "g51", "g51big", "g51lit", "g52", "g52lit", "g71", "g72", "g76", "g77", "g78"),
    (22, 2): ("g710",),
    (22, 8): ("g31", "g57", "g68", "g78ae", "g310", "g510", "g610", "g615", "g715"),
    (24, 1): ("g620", "g720"),
}
_WHOLE_WORDS_SINCE = (25, 1)

Release = tuple[int, int]


def version_in(build_information: str) -> str:
    """What ACL calls its release, such as `v24.11`; empty if it does not say."""
    match = re.search(r"arm_compute_version=(\S+)", build_information)
    return match[1] if match else ""


def parse_release(version: str) -> Release | None:
    """The release in a version such as `v24.11` or `v52.3.0`. A branch's build, `v0.0`, has none."""
    match = re.match(r"v([1-9]\d*)\.(\d+)", version)
    return (int(match[1]), int(match[2])) if match else None


def acl_ip(device_name: str, release: Release | None = None) -> str | None:
    """The ip that ACL looks up for a device; None where it asks for `5th Gen`, which no file can hold.

    With no release, it is the latest's.
    """
    if release and release < _WHOLE_WORDS_SINCE:
        return _older_acl_ip(device_name, release)
    if not (match := re.search(r"Mali-(([A-Za-z]\d*)\w*)", device_name)):
        return None
    word, model = match[1].lower(), match[2].lower()
    known = next((name for name in (word, model) if name in ACL_IPS), None)
    return known or ("midgard" if word.startswith("t") else None)


def _older_acl_ip(device_name: str, release: Release) -> str:
    """It takes the longest model that it knows anywhere in the name, so a G720 may pass for a G72."""
    _, mali, model = device_name.partition("Mali-")
    if not mali:
        return "midgard"
    known = (ip for since, ips in _KNOWN_SINCE.items() if since <= release for ip in ips)
    if found := [ip for ip in known if ip.upper() in model]:
        return max(found, key=len)
    if model.startswith("G") or "X" in model:
        return "valhall"
    return "midgard" if model.startswith("T") else "bifrost"


def device_ip(device_name: str, release: Release | None = None) -> str:
    """ACL's name for a Mali that it knows, else a slug that starts with a letter."""
    slug = "-".join(re.findall(r"[a-z0-9]+", re.sub(r"\((r|tm)\)", "", device_name.lower())))
    return acl_ip(device_name, release) or (slug if slug[:1].isalpha() else f"device-{slug}".rstrip("-"))
