"""Our kernels cannot show that a file is faster for ACL, so each command refuses, and names the way."""

from pathlib import Path

import pytest

import mlgo
from mlgo.options import CollectOptions, VerifyOptions
from mlgo.workflows.collect import collect
from mlgo.workflows.tune import tune
from mlgo.workflows.verify import verify

FILE = Path("heuristics.mlgo")
FLAGS = {"sources": ["resnet50"], "budget": 1}


@pytest.mark.parametrize(
    ("trained_for", "command"),
    [
        (None, lambda: collect(CollectOptions(reader="acl", **FLAGS))),
        (None, lambda: tune(CollectOptions(reader="acl", **FLAGS))),
        ("mlgo", lambda: verify(FILE, VerifyOptions(reader="acl", **FLAGS))),
        ("acl", lambda: verify(FILE, VerifyOptions(**FLAGS))),
    ],
    ids=["collect --for acl", "tune --for acl", "verify --for acl", "verify a file for ACL"],
)
def test_our_kernels_do_not_stand_in_for_acls(tmp_path, monkeypatch, trained_for, command):
    monkeypatch.chdir(tmp_path)
    if trained_for:
        Path("table.csv").write_text("m,n,k,candidate,time_us\n8,8,8,reshaped-only-rhs[4 4 4 2 1 1 0],5\n")
        mlgo.tune(replay="table.csv", ip="g710", for_=trained_for).export(FILE)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(mlgo.MlgoError, match="`mlgo tune NETWORK --acl DIR`"):
        command()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
