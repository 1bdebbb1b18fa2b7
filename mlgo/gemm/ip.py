"""Who reads a file, and the name under which it holds a device's trees."""

import re
from typing import Literal

Reader = Literal["acl", "mlgo"]
"""Whom a file is for, as `--for` spells it."""

MIDGARD_IPS = "midgard", "t600", "t700", "t800"
ACL_IPS = frozenset(
    {
        *("g31", "g51", "g51big", "g51lit", "g52", "g52lit", "g57", "g68", "g71", "g72", "g76", "g77"),
        *("g78", "g78ae", "g310", "g510", "g610", "g615", "g620", "g710", "g715", "g720"),
        *(*MIDGARD_IPS, "bifrost", "valhall"),
    }
)


def version_in(build_information: str) -> str:
    """What ACL calls its release, such as `v24.11`; empty if it does not say."""
    match = re.search(r"arm_compute_version=(\S+)", build_information)
    return match[1] if match else ""


def acl_ip(device_name: str) -> str | None:
    """The ip that the latest ACL looks up; None where it asks for `5th Gen`, which no file can hold."""
    if not (match := re.search(r"Mali-(([A-Za-z]\d*)\w*)", device_name)):
        return None
    word, model = match[1].lower(), match[2].lower()
    known = next((name for name in (word, model) if name in ACL_IPS), None)
    return known or ("midgard" if word.startswith("t") else None)


def device_ip(device_name: str) -> str:
    """ACL's name for a Mali that it knows, else a slug that starts with a letter."""
    slug = "-".join(re.findall(r"[a-z0-9]+", re.sub(r"\((r|tm)\)", "", device_name.lower())))
    return acl_ip(device_name) or (slug if slug[:1].isalpha() else f"device-{slug}".rstrip("-"))
