import pytest

from mlgo.acl import advice
from mlgo.acl import advice as naming
from mlgo.acl import rules as space
from mlgo.gemm.ip import acl_ip
from mlgo.store.records import Setup

VECTORS = (2, 3, 4, 8, 16)


@pytest.mark.parametrize("images", [True, False])
@pytest.mark.parametrize("dtype", ["f32", "f16", "qasymm8"])
def test_levels_nest_and_hold_only_what_acl_runs(dtype, images):
    rapid, normal, exhaustive = (
        space.candidates(dtype, level, images=images) for level in ("rapid", "normal", "exhaustive")
    )
    assert rapid[0] == space.default(dtype)
    assert rapid == normal[: len(rapid)] != normal == exhaustive[: len(normal)] != exhaustive
    assert len(set(map(str, exhaustive))) == len(exhaustive)
    other = "native" if dtype == "qasymm8" else "reshaped"
    assert {c.strategy for c in rapid} == {c.strategy for c in exhaustive} == {"reshaped-only-rhs", other}
    assert any(c.export_cl_image for c in exhaustive) == (images and dtype != "qasymm8")
    for c in exhaustive:
        assert (1 <= c.m0 <= 8, c.n0 in VECTORS, c.k0 in VECTORS) == (True,) * 3
        assert not c.export_cl_image or (c.k0 if c.transpose_rhs else c.n0) in (4, 8, 16)
        if c.strategy == "reshaped":
            assert c.m0 in (range(2, 9) if c.transpose_rhs else (2, 3, 4, 8))
        elif c.strategy != "native" and dtype == "qasymm8":
            assert c.transpose_rhs


@pytest.mark.parametrize(
    ("device", "ip", "last_line"),
    [
        ("Mali-G610 r0p0", None, "will look up 'g610'"),
        ("Mali-G610 r0p0", "g610", "will look up 'g610'"),
        ("Mali-T860", None, "will look up 'midgard'"),
        ("Mali-G610 r0p0", "g710", "will not find these trees"),
        ("Mali-LODX r0p0", "g610", "set_target"),
        ("Mali-G925", "mali-g925", "give a GPU that ACL knows as --ip"),
    ],
)
def test_says_what_acl_will_look_up(device, ip, last_line):
    assert last_line in naming.naming_remarks(device, acl_ip(device), ip)[-1]


def test_warns_only_where_the_file_may_not_help():
    ours, acls = (Setup(bench, "1", "acl", "Mali-G710", "") for bench in ("mlgo", "acl"))
    assert advice.ip_warnings("g710", "f32", acls, defers=False) == []
    assert advice.ip_warnings("g715", "qasymm8", None, defers=False) == []
    assert advice.ip_warnings("g715", "f32", None, defers=True) == []
    for ip, setup, words in (
        ("g710", ours, "slower than none"),
        ("g715", acls, "MMUL"),
        ("G710", None, "did you mean g710"),
    ):
        (line,) = advice.ip_warnings(ip, "f32", setup, defers=False)
        assert words in line
