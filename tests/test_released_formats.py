"""Files that a released version wrote. They are never made again: each must open whole for ever."""

import gzip
import math
from pathlib import Path

import mlgo
from mlgo.heuristics.card import read_card
from mlgo.heuristics.model import read_model
from mlgo.timings.searches import outcomes
from mlgo.timings.store import Store

FIRST = Path(__file__).parent / "data" / "released" / "1"
THIN, WIDE = mlgo.Problem(1, 256, 256), mlgo.Problem(512, 256, 256)


def test_a_store_of_version_1(tmp_path):
    (tmp_path / "timings.db").write_bytes(gzip.decompress((FIRST / "timings.db.gz").read_bytes()))
    with Store(tmp_path / "timings.db") as store:
        table, (first, *_) = store.table(1), store.cells(1, [THIN])
        assert outcomes(store, 1)[THIN].launch == "split 4 1 32 0"
        assert [slowdown for _, slowdown in store.drift(1)] == [1.25]
    assert table.times[WIDE] == {"native[1 4 4]": 90, "native[4 4 4]": 20, "native[8 8 8]": math.inf}
    assert (table.usage[WIDE].names, table.setup.device) == (("dense",), "Example GPU")
    assert first.result.samples_us == (3, 3.5)


def test_a_model_a_card_and_a_file_of_version_1():
    (entry,) = read_model(FIRST / "model.json")
    assert [entry.choose(problem) for problem in (THIN, WIDE)] == ["native[1 4 4]", "native[4 4 4]"]
    card = read_card(FIRST / "heuristics.mlgo")
    assert card.describes((FIRST / "heuristics.mlgo").read_bytes())
    assert card.facts("example-gpu", "f32").ranges["m"] == (1, 512)
    assert mlgo.Heuristics.load(FIRST / "heuristics.mlgo").leaf("example-gpu", WIDE, "native") == (4, 4, 4)
