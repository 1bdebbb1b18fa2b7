"""Programs that follow the manual. What they expect changes only with a step in CHANGELOG.md."""

import dataclasses
import json
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest

import mlgo

FILE = Path(__file__).parents[1] / "data" / "released" / "1" / "heuristics.mlgo"
IP = "example-gpu"
THIN, WIDE = mlgo.Problem(1, 256, 256), mlgo.Problem(512, 256, 256)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def test_problem():
    problem = mlgo.Problem(m=2, n=3, k=4, b=5, dtype="f16")
    assert (problem.m, problem.n, problem.k, problem.b, problem.dtype) == (2, 3, 4, 5, "f16")
    assert (problem.shape, problem.flops, str(problem)) == ((2, 3, 4, 5), 240, "2,3,4,5 f16")
    assert {dataclasses.replace(problem, b=1, dtype="f32")} == {mlgo.Problem(2, 3, 4)}
    assert pickle.loads(pickle.dumps(problem)) == problem
    assert sorted([WIDE, THIN]) == [THIN, WIDE]


def test_strategy_and_config():
    strategies = mlgo.Strategy.NATIVE, mlgo.Strategy.RESHAPED_ONLY_RHS, mlgo.Strategy.RESHAPED
    assert strategies == ("native", "reshaped-only-rhs", "reshaped")
    config = mlgo.Config(
        strategy=mlgo.Strategy("reshaped"),
        m0=2,
        n0=4,
        k0=8,
        v0=3,
        h0=5,
        interleave_lhs=True,
        interleave_rhs=False,
        transpose_rhs=True,
        export_cl_image=False,
    )
    sizes = config.m0, config.n0, config.k0, config.v0, config.h0
    flags = config.interleave_lhs, config.interleave_rhs, config.transpose_rhs, config.export_cl_image
    assert config.leaf == (*sizes, *flags) == (2, 4, 8, 3, 5, 1, 0, 1, 0)
    assert str(config) == f"{config.strategy}[2 4 8 3 5 1 0 1 0]"
    assert mlgo.Config(mlgo.Strategy.NATIVE, 1, 2, 3).leaf == (1, 2, 3)


def test_heuristics():
    trees = mlgo.Heuristics.load(path=FILE)
    assert trees.strategy(ip=IP, problem=THIN) is trees.strategy(IP, WIDE) is mlgo.Strategy.NATIVE
    assert trees.leaf(ip=IP, problem=THIN, strategy="native") == (1, 4, 4)
    assert trees.leaf(IP, WIDE, mlgo.Strategy.RESHAPED) is trees.strategy("g710", WIDE) is None


def test_errors_and_warnings():
    Path("damaged.mlgo").write_text("<header>")
    with pytest.raises(mlgo.FormatError) as raised:
        mlgo.Heuristics.load("damaged.mlgo")
    assert isinstance(raised.value, mlgo.MlgoError)
    assert isinstance(raised.value, ValueError)
    with pytest.warns(mlgo.MlgoWarning):
        mlgo.Predictor("damaged.mlgo", ip=IP, tuning_level="none")
    assert issubclass(mlgo.MlgoWarning, UserWarning)


def test_kernel_selector():
    shapes = [(m, 256, 256) for m in (1, 2, 4, 8, 64, 128, 256, 512)]
    times = [(2 * m, 30 + m) for m, _, _ in shapes]
    selector = mlgo.KernelSelector(max_leaves=4, random_state=1).fit(X=shapes, y=times, sample_weight=[1] * 8)
    assert selector.predict(X=[(3, 256, 256), (300, 256, 256)]).tolist() == [0, 1]
    assert selector.score(X=shapes, y=times) == 1
    assert (selector.candidates_.tolist(), selector.n_leaves_, selector.pins_) == ([0, 1], 2, {})
    assert selector.describe().splitlines()[-1] == "else: 1"
    assert selector.get_params() == {"keys": None, "max_leaves": 4, "random_state": 1}


def test_predicting():
    options = {"MLGOTuningFilePath": str(FILE), "TuningLevel": 0}
    for predictor in (
        mlgo.Predictor(file=FILE, ip=IP, strict=True, tuning_level="none", miss_file="misses.csv"),
        mlgo.Predictor.from_backend_options(options={"GpuAcc": options}, ip=IP, miss_file="misses.csv"),
    ):
        choice = predictor.predict(problem=WIDE)
        assert (choice.config, choice.source) == (mlgo.Config(mlgo.Strategy.NATIVE, 4, 4, 4), "tree")
        assert "heuristics.mlgo" in choice.reason
        assert predictor.predict(mlgo.Problem(7, 8, 9, dtype="f16")).source == "default"
        predictor.close()
    assert "7,8,9,1,f16" in Path("misses.csv").read_text()


def test_tuning():
    small = mlgo.Problem(8, 8, 8)
    with mlgo.Predictor(device="cpu", tuning_level="rapid", budget=1, tuning_file="tuned.db") as predictor:
        assert [predictor.predict(small).source for _ in range(2)] == ["tuned", "measured"]
        predictor.save(path="shipped.db")
    with mlgo.Predictor(device="cpu", tuning_level="none") as predictor:
        predictor.load(path="shipped.db")
        assert predictor.predict(small).source == "measured"


def test_warming_up():
    with mlgo.Predictor(tuning_level="none") as predictor:
        predictor.warm_up(problems=[mlgo.Problem(8, 8, 8)], queue=None)
        assert (predictor.matmul(np.ones((8, 8), np.float32), np.ones((8, 8), np.float32)) == 8).all()


def test_multiplying():
    a, b = np.arange(12, dtype=np.float32).reshape(3, 4), np.ones((4, 8), np.float32)
    left = mlgo.Quantized(values=a.astype(np.uint8), scale=0.5, zero_point=0)
    right = mlgo.Quantized(b.astype(np.uint8), 2.0, 0)
    assert (left.values.shape, left.scale, left.zero_point) == ((3, 4), 0.5, 0)
    options = {"tuning_level": "none", "device": 0}
    with mlgo.Predictor(
        num_threads=-1, memory_pool=False, reuse_weights=False, profiling=True, **options
    ) as predictor:
        np.testing.assert_array_equal(predictor.matmul(a=a, b=predictor.prepare(b=b), name="dense"), a @ b)
        np.testing.assert_array_equal(predictor.matmul(left, right), a @ b)
        np.testing.assert_array_equal(predictor.matmul(left, right, output=(2.0, 10)), a @ b / 2 + 10)
        predictor.write_profile(path="profile.json")
    assert json.loads(Path("profile.json").read_text())["ArmNN"]["Graph"][0]["Layer Name"] == "dense"
    with mlgo.Predictor(convert_to_uint8=True, **options) as predictor:
        np.testing.assert_allclose(predictor.matmul(a, b), a @ b, atol=0.2)


def test_a_fused_layer_and_binding():
    import pyopencl as cl
    from pyopencl.array import to_device

    context = cl.create_some_context(interactive=False)
    queue = cl.CommandQueue(context)
    x = mlgo.Quantized(to_device(queue, np.ones((2, 4), np.int8)), 0.5, -1)
    w = mlgo.Quantized(np.ones((4, 2), np.int8), np.array([1, 2]), 0)
    bias, out = np.array([-9, 1], np.float32), to_device(queue, np.zeros((2, 2), np.float32))
    with mlgo.Predictor(tuning_level="none") as predictor:
        assert predictor.matmul(x, w, bias=bias, activation="relu6", out=out, output=np.float32) is out
        assert out.get().tolist() == [[0, 6]] * 2
        run = predictor.bind(a=x, b=w, bias=bias, activation=None, out=out, output=np.float32, name="dense")
        assert run().get().tolist() == run.out.get().tolist() == [[-5, 9]] * 2


def test_tune():
    Path("kernels.py").write_text(
        "candidates = ['thin', 'wide', 'broken']\n"
        "def measure(problem, candidate):\n"
        "    return {'thin': problem.m, 'wide': 100}[candidate]\n"
    )
    Path("shapes.csv").write_text("m,n,k\n2,256,256\n900,256,256\n")
    with pytest.warns(mlgo.MlgoWarning, match="run-failed"):
        tuned = mlgo.tune(
            "shapes.csv",
            [THIN, WIDE],
            bench="kernels.py",
            level="exhaustive",
            dtype="bf16",
            budget=60,
            output=None,
            name=None,
        )
    verdict, given = json.loads(json.dumps(tuned.verdicts))
    assert (verdict["dtype"], verdict["verdict"]) == ("bf16", "faster")
    assert [verdict["gain"], given["gain"]] == pytest.approx([(2 + 900) / (2 + 100), (1 + 512) / (1 + 100)])
    timed = tuned.timings[tuned.timings.status == "ok"]
    assert timed.groupby("candidate").time_us.sum().to_dict() == {"thin": 1415, "wide": 400}
    assert {"m", "n", "k", "b", "dtype"} < set(tuned.timings)
    assert not Path("pick.py").exists()
    tuned.export("pick.py", name="choose")
    assert runpy.run_path("pick.py")["choose"](900, 256, 256, dtype="bf16") == "wide"
    tuned.export("model.json")
    assert json.loads(Path("model.json").read_text())["format"] == "mlgo-model"
