"""A Hugging Face `config.json` as a network. Only architectures that are known by name are read."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from mlgo.errors import FormatError, MlgoError
from mlgo.gemm.keys import MAX_DIMENSION
from mlgo.gemm.layers import Dense, Layer, LeftOut
from mlgo.shapes.network import Dims, Network, built_network, layer_dtype
from mlgo.shapes.transformer import ATTENTION, FEED_FORWARD, PROJECTIONS, Transformer

_LIKE_LLAMA = "llama", "mistral", "qwen2", "qwen3", "gemma"
_ENCODERS = "bert", "roberta", "xlm-roberta", "distilbert"
_KNOWN = (*_LIKE_LLAMA, "gpt2", *_ENCODERS)
_MOST_BYTES = 16 << 20


class _Config:
    def __init__(self, path: str, fields: dict[str, Any]) -> None:
        self.path, self.fields, self.kind = path, fields, fields.get("model_type")
        names = fields.get("architectures")
        self.architecture = str(names[0]) if isinstance(names, list) and names else ""
        self.task = self.architecture.rpartition("For")[2] if "For" in self.architecture else ""

    def size(self, name: str, default: int | None = None) -> int:
        value = default if self.fields.get(name) is None else self.fields[name]
        if type(value) is not int or not 0 < value <= MAX_DIMENSION:
            found = "is missing" if value is None else f"is {value!r:.40}, but must be a whole number above 0"
            raise FormatError(f"{self.path}: {name} {found}")
        return value

    def optional(self, name: str) -> int | None:
        return None if self.fields.get(name) is None else self.size(name)

    @property
    def labels(self) -> int:
        names = self.fields.get("id2label")
        return len(names) if isinstance(names, dict) and names else self.size("num_labels", 2)


def read_config(path: str, content: bytes, dims: Dims) -> Network:
    config = _parse(path, content)
    if config.kind not in _KNOWN or config.fields.get("use_sliding_window"):
        name = f"{config.architecture or config.kind}{' with a sliding window' * (config.kind in _KNOWN)}"
        raise MlgoError(
            f"{path} is of an unknown architecture, {name:.80}. mlgo knows the model types "
            f"{', '.join(_KNOWN)}. For any other, export it to ONNX"
        )
    if config.kind in _ENCODERS:
        network = built_network(path, partial(_encoder, config), {"batch": 1, "seq": 128}, dims)
        if config.task not in ("", "SequenceClassification", "TokenClassification", "QuestionAnswering"):
            network.assumed.append(
                f"{path} is read as a plain encoder, without the head of {config.architecture}."
            )
    else:
        network = built_network(path, partial(_decoder, config), {"batch": 1, "seq": 128, "past": 0}, dims)
    dtype = layer_dtype(str(config.fields.get("dtype") or config.fields.get("torch_dtype") or "f32"))
    network.layers = [x if isinstance(x, LeftOut) else replace(x, dtype=dtype) for x in network.layers]
    if config.fields.get("quantization_config"):
        network.assumed.append(f"{path} has quantised weights, which are taken to be widened to {dtype}.")
    return network


def _parse(path: str, content: bytes) -> _Config:
    if len(content) > _MOST_BYTES:
        raise FormatError(f"{path} is past the limit of {_MOST_BYTES >> 20} MiB for a config.json")
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is a truncated or damaged config.json: {error}") from None
    if not isinstance(fields, dict) or "model_type" not in fields:
        raise FormatError(f"{path} is not a Hugging Face transformer's config.json: it has no model_type")
    return _Config(path, fields)


def _decoder(config: _Config, batch: int, seq: int, past: int) -> Iterator[Layer]:
    model = _gpt2(config) if config.kind == "gpt2" else _llama(config)
    if config.kind == "mistral" and (window := config.optional("sliding_window")):
        past = min(past, window - 1)  # the cache drops the rest
    yield from model.blocks(batch, seq, past + seq)
    if config.task == "CausalLM" or config.architecture in ("", "GPT2LMHeadModel"):
        yield model.logits(batch, config.size("vocab_size"))
    elif config.task:
        outputs = 2 if config.task == "QuestionAnswering" else config.labels
        yield Dense(name="score", rows=batch * seq, inputs=model.width, outputs=outputs, bias=False)


def _llama(config: _Config) -> Transformer:
    biased: tuple[str, ...] = PROJECTIONS if config.kind == "qwen2" else ()
    biased += ATTENTION if config.fields.get("attention_bias") else ()
    biased += FEED_FORWARD if config.fields.get("mlp_bias") else ()
    return replace(
        _plain(config),
        key_heads=config.optional("num_key_value_heads"),
        head_size=config.optional("head_dim") or {"gemma": 256, "qwen3": 128}.get(str(config.kind)),
        is_gated=True,
        biased=biased,
    )


def _gpt2(config: _Config) -> Transformer:
    layers, width, heads = map(config.size, ("n_layer", "n_embd", "n_head"))
    return Transformer(
        layers=layers, width=width, heads=heads, inner=config.size("n_inner", 4 * width), is_fused=True
    )


def _plain(config: _Config) -> Transformer:
    names = "num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size"
    if config.kind == "distilbert":
        names = "n_layers", "dim", "n_heads", "hidden_dim"
    layers, width, heads, inner = map(config.size, names)
    return Transformer(layers=layers, width=width, heads=heads, inner=inner)


def _encoder(config: _Config, batch: int, seq: int) -> Iterator[Layer]:
    model = _plain(config)
    yield from model.blocks(batch, seq, seq)
    if config.task in ("TokenClassification", "QuestionAnswering"):
        outputs = config.labels if config.task == "TokenClassification" else 2
        yield Dense(name="classifier", rows=batch * seq, inputs=model.width, outputs=outputs)
    elif config.task == "SequenceClassification":
        yield model.pooler(batch)
        yield Dense(name="classifier", rows=batch, inputs=model.width, outputs=config.labels)
    elif config.kind != "distilbert":
        yield model.pooler(batch)
