"""A transformer's layers, from its sizes."""

from collections.abc import Iterator
from dataclasses import dataclass

from mlgo.gemm.layers import Dense, Layer, MatMul

PROJECTIONS = "query", "key", "value"
ATTENTION, FEED_FORWARD = (*PROJECTIONS, "qkv", "output"), ("gate", "up", "down")


@dataclass(frozen=True, kw_only=True)
class Transformer:
    layers: int
    width: int
    heads: int
    inner: int  # the width within a feed-forward
    key_heads: int | None = None  # if there are fewer, each is repeated for several heads
    head_size: int | None = None  # unless it is width ÷ heads
    is_gated: bool = False
    is_fused: bool = False  # one layer gives the queries, keys and values
    biased: tuple[str, ...] = (*ATTENTION, *FEED_FORWARD)

    def blocks(self, batch: int, tokens: int, keys: int) -> Iterator[Layer]:
        """Each of the new `tokens` attends to all the `keys`. A mask saves nothing: all scores count."""
        size, heads = self.head_size or self.width // self.heads, batch * self.heads
        queries, shared = self.heads * size, (self.key_heads or self.heads) * size
        widths = (
            {"qkv": queries + 2 * shared}
            if self.is_fused
            else {"query": queries, "key": shared, "value": shared}
        )
        dense = {part: (self.width, outputs) for part, outputs in widths.items()}
        dense["output"] = queries, self.width
        dense |= dict.fromkeys(("gate", "up") if self.is_gated else ("up",), (self.width, self.inner))
        dense["down"] = self.inner, self.width
        for name in (f"layer{number}" for number in range(self.layers)):
            for part, (inputs, outputs) in dense.items():
                bias = part in self.biased
                yield Dense(
                    name=f"{name}.{part}", rows=batch * tokens, inputs=inputs, outputs=outputs, bias=bias
                )
            yield MatMul(name=f"{name}.scores", m=tokens, n=keys, k=size, batch=heads)
            yield MatMul(name=f"{name}.context", m=tokens, n=size, k=keys, batch=heads)

    def pooler(self, batch: int) -> Dense:
        return Dense(name="pooler", rows=batch, inputs=self.width, outputs=self.width, activation="tanh")

    def logits(self, batch: int, vocabulary: int) -> Dense:
        """Of the last token alone, as when text is generated."""
        return Dense(name="logits", rows=batch, inputs=self.width, outputs=vocabulary, bias=False)
