"""config.json, against a trace of the model that the library `transformers` builds from it."""

import json
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest

from mlgo import MlgoError
from tests.shapes.traces import trace
from tests.shapes.workloads import workload_of

SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "num_attention_heads": 4,
    "intermediate_size": 80,
    "vocab_size": 99,
}
GROUPED = SMALL | {"num_key_value_heads": 2}
LLAMA = GROUPED | {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
LABELS = {"id2label": dict(enumerate("abcde"))}
DISTILLED = {"n_layers": 2, "dim": 48, "n_heads": 4, "hidden_dim": 80}


def found(source, **sizes):
    workload = workload_of([str(source)], dims=[f"{axis}={size}" for axis, size in sizes.items()])
    return {problem.shape: usage.count for problem, usage in workload.problems.items()}


@pytest.fixture(scope="module")
def traced():
    if not (os.getenv("MLGO_TRANSFORMERS") and find_spec("torch")):
        pytest.skip("needs PyTorch, and MLGO_TRANSFORMERS to name a folder with the library transformers")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        submit = partial(process.submit, trace, os.environ["MLGO_TRANSFORMERS"])
        yield lambda *arguments, **sizes: submit(*arguments, **sizes).result()


@pytest.mark.parametrize(
    ("name", "architecture", "sizes"),
    [
        ("HuggingFaceTB/SmolLM2-135M", "LlamaForCausalLM", {"past": 3}),
        ("distilbert/distilgpt2", "GPT2LMHeadModel", {"past": 9}),
        ("google-bert/bert-base-uncased", "BertModel", {}),
    ],
)
def test_a_published_model(traced, tmp_path, name, architecture, sizes):
    hub = pytest.importorskip("huggingface_hub")
    try:
        text = Path(hub.hf_hub_download(name, "config.json")).read_text()
    except Exception as error:
        pytest.skip(f"cannot fetch {name}: {error}")
    (tmp_path / "config.json").write_text(text)
    assert found(tmp_path, batch=2, seq=5, **sizes) == traced(tmp_path, architecture, 2, 5, **sizes)


@pytest.mark.parametrize(
    ("kind", "architecture", "fields"),
    [
        ("llama", "LlamaModel", SMALL | {"head_dim": 16}),
        ("llama", "LlamaForTokenClassification", GROUPED | LABELS),
        ("mistral", "MistralForCausalLM", GROUPED | {"sliding_window": 4}),
        ("qwen2", "Qwen2ForCausalLM", GROUPED | {"sliding_window": 4}),
        ("qwen3", "Qwen3ForCausalLM", GROUPED),
        ("gemma", "GemmaForCausalLM", GROUPED),
        (
            "gpt2",
            "GPT2LMHeadModel",
            {"n_layer": 2, "n_embd": 48, "n_head": 4, "n_inner": 80, "vocab_size": 99},
        ),
        ("bert", "BertForSequenceClassification", SMALL | LABELS),
        ("bert", "BertForQuestionAnswering", SMALL),
        ("roberta", "RobertaForTokenClassification", SMALL | LABELS),
        ("xlm-roberta", "XLMRobertaForSequenceClassification", SMALL),
        ("distilbert", "DistilBertModel", DISTILLED),
        ("distilbert", "DistilBertForSequenceClassification", DISTILLED),
    ],
)
def test_each_model_type(traced, tmp_path, kind, architecture, fields):
    config = fields | {"model_type": kind, "architectures": [architecture]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    sizes = {"past": 7} if re.search("CausalLM|LMHead", architecture) else {}
    assert found(tmp_path, batch=3, seq=2, **sizes) == traced(tmp_path, architecture, 3, 2, **sizes)


def test_a_file_and_its_folder_go_by_the_models_name(tmp_path):
    folder = tmp_path / "models--acme--tiny/snapshots/0123abc"
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(LLAMA), encoding="utf-16")
    (tmp_path / "small.json").write_text(json.dumps(LLAMA))
    workloads = [
        workload_of([str(path)]) for path in (folder, folder / "config.json", tmp_path / "small.json")
    ]
    assert [workload.name for workload in workloads] == ["tiny", "tiny", "small.json"]
    assert workloads[0].problems == workloads[1].problems == workloads[2].problems
    with pytest.raises(MlgoError, match=r"a folder with no config\.json"):
        workload_of([str(tmp_path)])


def test_a_users_own_folder_of_snapshots_renames_nothing(tmp_path, monkeypatch):
    (tmp_path / "snapshots/step-9").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "snapshots")
    Path("step-9/config.json").write_text(json.dumps(LLAMA))
    Path("shapes.csv").write_text("m,n,k\n1,2,3\n")
    sources = ["step-9", "shapes.csv", "resnet50"]
    assert [workload_of([source]).name for source in sources] == sources


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"model_type": "t5", "architectures": ["T5Model"]}', "unknown architecture, T5Model.* llama, "),
        (json.dumps(LLAMA | {"model_type": "qwen2", "use_sliding_window": True}), "with a sliding window"),
        (json.dumps(LLAMA | {"hidden_size": None}), "hidden_size is missing"),
        (json.dumps(LLAMA | {"vocab_size": "99"}), "vocab_size is '99', but must be"),
        (json.dumps(LLAMA | {"num_hidden_layers": 10**9}), "limit of 1,000,000 layers"),
        (json.dumps(LLAMA)[:-9], "truncated or damaged"),
        ("[]", "has no model_type"),
    ],
)
def test_what_cannot_be_read_says_why(load, text, message):
    with pytest.raises(MlgoError, match=message):
        load(text, "config.json")


def test_a_bf16_network_on_our_kernels_gets_one_message(mlgo_cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"torch_dtype": "bfloat16"}))
    listed = mlgo_cli("shapes", "config.json", "--json")
    assert {problem["dtype"] for problem in json.loads(listed.stdout)} == {"bf16"}
    assert "Next: mlgo tune config.json --dtype f16" in listed.stderr
    printed = mlgo_cli("tune", "config.json", fails=True).stderr
    assert re.findall(".*bf16.*", printed) == [
        f"error: {tmp_path.name} is in bf16, which these kernels lack: add --dtype f16, or name another of "
        "f32, f16, qasymm8"
    ]
