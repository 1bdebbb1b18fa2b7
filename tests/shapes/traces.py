"""Runs in a process of its own, since `transformers` needs another `tokenizers` than the example does."""

import re
import sys
from collections import Counter


def trace(library, folder, architecture, batch, seq, past=0):
    """The products of one forward pass, which follows one over `past` tokens."""
    sys.path.insert(0, library)
    import torch
    import transformers
    from torch.utils._python_dispatch import TorchDispatchMode

    products = Counter()

    class Trace(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if re.fullmatch("(add|b|baddb)?mm", function.overloadpacket.__name__):
                (*b, m, k), n = args[-2].shape, args[-1].shape[-1]
                products[m, n, k, *(b or [1])] += k > 1  # rotary angles are an outer product
            return function(*args, **kwargs or {})

    config = transformers.AutoConfig.from_pretrained(folder, attn_implementation="eager")
    with torch.device("meta"):
        model = getattr(transformers, architecture)(config)
    model = model.to_empty(device="cpu").eval()  # whose values do not matter
    for buffer in model.buffers():
        buffer.zero_()
    options = {"logits_to_keep": 1} if re.search("CausalLM|LMHead", architecture) else {}
    with torch.no_grad():
        if past:
            options["past_key_values"] = model(torch.ones(batch, past, dtype=int)).past_key_values
        with Trace():
            model(torch.ones(batch, seq, dtype=int), **options)
    return +products
