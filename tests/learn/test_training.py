import math
import random
from dataclasses import replace

import pytest

from mlgo import Heuristics, MlgoError, Problem
from mlgo.acl.advice import export_warnings
from mlgo.gemm.features import features
from mlgo.learn.pins import room_for_pins, with_pins
from mlgo.learn.train import train
from mlgo.outputs import output_at
from mlgo.store.records import Table, Usage
from mlgo.store.setup import OUR_KERNELS, Setup
from mlgo.trees.tree import Leaf, answer, leaves

NATIVE = "native[1 4 4]", "native[4 4 4]"
RHS = "reshaped-only-rhs[1 4 4 8 1 1 0]", "reshaped-only-rhs[4 4 4 8 1 1 0]"
RESHAPED = "reshaped[4 4 4 2 2 1 1 1 0]", "reshaped[8 4 4 2 2 1 1 1 0]"
IMAGE, UNTRANSPOSED = "reshaped-only-rhs[2 4 4 8 1 1 1]", "reshaped-only-rhs[2 4 4 8 1 0 0]"


def device(count=16, dtype="f32", noise=0.05, seed=0):
    """Native wins where m is small and reshaped where it is large. In a strategy, n picks the config."""
    rng, table = random.Random(seed), Table()
    for _ in range(count):
        m, n, k = (int(2 ** rng.uniform(0, 12)) for _ in range(3))
        slowness = {NATIVE: 1 if m < 16 else 3, RHS: 1.5, RESHAPED: 1 if m > 256 else 3}
        table.times[Problem(m, n, k, dtype=dtype)] = {
            label: k * factor * (1 if wide == (n > 64) else 1.3) * rng.lognormvariate(0, noise)
            for pair, factor in slowness.items()
            for wide, label in enumerate(pair)
        }
    return table


def exported(entry, folder):
    """Asks the file for a label: the chosen strategy's, or that of a strategy forced on it."""
    output_at(folder / "h.mlgo").write([replace(entry, ip="g710")])
    trees = Heuristics.load(folder / "h.mlgo")

    def ask(problem, strategy=None):
        strategy = strategy or trees.strategy("g710", problem)
        return f"{strategy}[{' '.join(map(str, trees.leaf('g710', problem, strategy)))}]"

    return ask


def sizes(entry):
    return [len(leaves(tree)) for tree in (entry.tree, entry.forest.strategy, *entry.forest.configs.values())]


def test_the_file_is_exact_where_measured_and_pins_touch_nothing_else(tmp_path):
    table = replace(device(noise=0.2), noise=0)  # rough, but known to repeat exactly
    (entry,) = train(table)
    ask = exported(entry, tmp_path)
    shares = [min(row.values()) / row[ask(problem)] for problem, row in table.times.items()]
    assert min(shares) >= 0.96
    assert math.prod(shares) ** (1 / len(shares)) == pytest.approx(entry.scores.measured.mean, abs=1e-5)
    assert entry.scores.measured.mean >= 0.995 > entry.scores.unseen.mean
    assert entry.pins
    for problem in entry.pins:
        for axis in "mnkb":
            near = replace(problem, **{axis: getattr(problem, axis) + 1})
            assert ask(near) == answer(entry.tree, features(near))[0]


def test_many_small_losses_are_pinned_until_the_mean_is_high():
    table = Table({Problem(m, 8, 8): {"a": 1 + m % 2 / 40, "b": 1.025 - m % 2 / 40} for m in range(1, 41)})
    (entry,) = train(replace(table, noise=0))
    assert entry.scores.measured.mean >= 0.995
    assert entry.scores.unseen.mean < 0.995  # no threshold can tell odd from even


def test_an_overruled_strategy_still_gets_a_config_trained_for_the_shape(tmp_path):
    ask = exported(*train(device(40, noise=0)), tmp_path)
    for m in 2, 2000:
        assert [ask(Problem(m, n, 100), "reshaped-only-rhs") for n in (4, 2000)] == list(RHS)


@pytest.mark.parametrize("cap", [1, 9])
def test_the_cap_holds_for_every_tree_pins_included(cap, tmp_path):
    (entry,) = train(replace(device(noise=0.2), noise=0), max_leaves=cap)
    exported(entry, tmp_path)
    assert max(sizes(entry)) <= cap


@pytest.mark.parametrize("cap", [None, 2])
def test_no_tree_gives_a_config_where_it_failed(cap, tmp_path):
    table = device()
    for row in list(table.times.values())[::3]:
        row.update(dict.fromkeys((NATIVE[1], RHS[0], RESHAPED[1]), math.inf))
    (entry,) = train(table, max_leaves=cap)
    ask = exported(entry, tmp_path)
    for problem, row in table.times.items():
        assert all(row[ask(problem, s)] < math.inf for s in ("native", "reshaped-only-rhs", "reshaped"))
    assert max(sizes(entry)) <= (cap or math.inf)


def test_a_cap_that_forces_a_failure_is_refused():
    a, b = NATIVE
    table = Table({Problem(1, 1, 1): {a: 1, b: math.inf}, Problem(9, 9, 9): {a: math.inf, b: 1}})
    with pytest.raises(MlgoError, match="raise --max-leaves"):
        train(table, max_leaves=1)


def test_a_problem_on_which_nothing_ran_is_reported_and_gets_an_untried_candidate():
    table = Table({Problem(m, 1, 1): {"a": 1, "b": 2} for m in range(1, 6)})
    table.times[lost := Problem(3, 1, 1)] = {"a": math.inf}
    (entry,) = train(table)
    assert entry.choose(lost) == "b"
    assert "3,1,1,1 f32" in entry.warnings[0]


@pytest.mark.parametrize(
    ("dtype", "images", "trees", "winner"),
    [
        ("f32", True, {"reshaped-only-rhs", "reshaped"}, IMAGE),
        ("f16", False, {"reshaped-only-rhs", "reshaped"}, UNTRANSPOSED),
        ("qasymm8", True, {"reshaped-only-rhs", "native"}, NATIVE[0]),
    ],
)
def test_for_acl_keeps_to_what_acl_obeys(dtype, images, trees, winner):
    ranked = "fast-opaque", "reshaped[4 1 4 2 2 1 1 1 0]", IMAGE, UNTRANSPOSED, *NATIVE, *RHS, *RESHAPED
    table = Table({Problem(64, 64, 64, dtype=dtype): {label: 2.0**i for i, label in enumerate(ranked)}})
    table.setup = Setup("acl", "52.3", "acl", "Mali-G710", "r1", "g710")
    (entry,) = train(table, images=images)
    assert (entry.ip, entry.reader, entry.choose(*table.times)) == ("g710", "acl", winner)
    assert set(entry.forest.configs) == trees
    assert entry.scores.unseen is None


@pytest.mark.parametrize("others", [("acl-default", *RHS), (*RHS, *RESHAPED), RESHAPED])
def test_acl_gets_an_image_only_on_the_shapes_where_one_was_timed(tmp_path, others):
    problems = sorted(device(30).times)
    table = Table({p: dict.fromkeys(others, 2.0) | {IMAGE: 1.0} for p in problems}, noise=0)
    table.defaults = {"f32": others[0]} if others[0] == "acl-default" else {}
    for problem in problems[::4]:
        table.times[problem] = dict.fromkeys(others, 2.0) | {others[0]: math.inf}
    (entry,) = train(table, reader="acl")
    ask = exported(entry, tmp_path)
    for problem in (*problems, *(replace(p, k=p.k + 1) for p in problems), *device(200, seed=1).times):
        # A product whose weights are not constant takes this tree's answer, whatever the strategy.
        reads_image = ask(problem, "reshaped-only-rhs").endswith("1]")
        assert reads_image == (IMAGE in table.times.get(problem, ())) == (entry.choose(problem) == IMAGE)
    assert not any("image" in line for line in export_warnings(replace(entry, ip="g710")))


def test_acl_cannot_be_given_images_alone():
    with pytest.raises(MlgoError, match="every f32 config reads an image"):
        train(Table({Problem(8, 8, 8): {IMAGE: 1}}), reader="acl")


def test_our_own_kernels_do_not_stand_in_for_acls():
    table = Table({Problem(64, 64, 64): dict.fromkeys(RHS, 1)})
    table.setup = Setup(OUR_KERNELS, "2", "derived", "Mali-G710", "r1", "g710")
    with pytest.raises(MlgoError, match=r"only ACL's own kernels.*--acl DIR"):
        train(table, reader="acl")
    assert train(table)[0].reader == "mlgo"
    assert train(replace(table, setup=None), reader="acl")[0].reader == "acl"


def test_float_native_never_falls_back_on_blocks_of_one():
    (entry,) = train(Table({Problem(64, 64, 64): {RESHAPED[0]: 1}}), reader="acl")
    assert entry.forest.configs["reshaped-only-rhs"].value[:3] == (4, 4, 4)


def test_nothing_to_learn_from_is_explained():
    with pytest.raises(MlgoError, match="no timings"):
        train(Table())
    with pytest.raises(MlgoError, match="2 that ACL would not obey"):
        train(Table({Problem(1, 1, 1): dict.fromkeys(NATIVE, 1)}), reader="acl")


def test_each_type_has_its_entry_and_counts_weigh():
    often, rare = Problem(1, 1, 1, dtype="f16"), Problem(9, 9, 9, dtype="f16")
    times = {often: {"a": 1.1, "b": 1}, rare: {"a": 1, "b": 2}, Problem(1, 1, 1): {"a": 1, "b": 4}}
    f32, f16 = train(Table(times, {often: Usage(50)}, {"f32": "b"}), max_leaves=1)
    assert (f32.tree, f32.scores.measured.mean, f32.forest) == (Leaf(("b", "a")), 0.25, None)
    assert (f16.tree, f16.scores.default) == (Leaf(("b", "a")), None)


def test_the_order_of_the_rows_has_no_effect():
    table = device(6)
    shuffled = Table({p: dict(reversed(row.items())) for p, row in reversed(table.times.items())})
    assert train(table) == train(shuffled)


def test_sizes_that_float32_confuses_still_export(tmp_path):
    times = {Problem(2**24 + i, 1, 1): {NATIVE[i]: 1, NATIVE[1 - i]: 2} for i in (0, 1)}
    ask = exported(*train(Table(times)), tmp_path)
    assert len({ask(problem) for problem in times}) == 1


def test_thousands_of_pins_stay_within_acls_depth_and_their_room():
    pins = {Problem(m, 7, 7): m for m in range(1, room_for_pins(8000) + 1)}
    tree = with_pins(Leaf(0), pins)
    assert all(answer(tree, features(problem)) == m for problem, m in pins.items())
    assert len(leaves(tree)) <= 8001
