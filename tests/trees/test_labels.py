import enum
from collections import namedtuple

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from mlgo.gemm.config import Candidate
from mlgo.trees.labels import label_of, listed

ATOMS = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
)
DATA = st.recursive(
    ATOMS,
    lambda item: st.lists(item) | st.lists(item).map(tuple) | st.dictionaries(ATOMS, item),
    max_leaves=6,
)


@settings(max_examples=60, derandomize=True)
@given(DATA)
@example("{'m': 64}")
@example("py:{'m': 64}")
@example("acl_default")
@example("\ud800\0")
@example("")
@example((1,))
def test_a_candidate_comes_back_as_it_was_listed(candidate):
    label = label_of(candidate)
    assert (listed(label), type(listed(label))) == (candidate, type(candidate))
    assert label
    assert label.isprintable()


@pytest.mark.parametrize("label", ["{'m': 64}", "64", "None", "py:", "py:open('x')", "py:{[]: 1}", "py:(((1"])
def test_a_label_from_a_table_is_a_string(label):
    assert listed(label) == label


def test_a_dict_has_one_label_which_names_its_numbers():
    label = label_of({"warps": 4, "block_m": 64})
    assert label == label_of({"block_m": 64, "warps": 4}) == "py:{'block_m': 64, 'warps': 4}"
    assert Candidate(label).parameters == {"block_m": 64, "warps": 4}


def test_other_data_is_refused():
    endless = []
    endless.append(endless)
    for candidate in print, {"m": {1}}, [float("nan")], namedtuple("T", "m")(1), enum.IntEnum("E", "a").a:
        with pytest.raises(ValueError, match="is not plain data"):
            label_of(candidate)
    with pytest.raises(ValueError, match="nested"):
        label_of(endless)
    with pytest.raises(ValueError, match="limit is 10,000"):
        label_of([0] * 5000)
