"""The cases of linear attention with a decay for each token, and how each contender is called at its best."""

import dataclasses
import functools
import importlib
import math
import os
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.lightning import LENGTHS, MOST_TOKENS, require_gpu, set_up_tuning
from bench.softmax import Forward, Inputs

BLOCK = 64  # tokens that the definition takes at a time


@dataclasses.dataclass(frozen=True)
class Gated:
    """With q and k of length 1, and a scale of 1. In memory the inputs are [B, L, H, D], for the peers."""

    batch: int
    heads: int
    key_heads: int
    length: int
    dim: int
    delta: bool = True
    has_peers: bool = True

    def describe(self) -> str:
        rule = "delta rule" if self.delta else "a decay for each token"
        return f"{rule}, B {self.batch}, H {self.heads}/{self.key_heads}, {self.length}, D {self.dim}"

    def shrunk(self, factor: int) -> "Gated":
        batch, keys, length = (math.ceil(size / factor) for size in (self.batch, self.key_heads, self.length))
        heads = keys * self.heads // self.key_heads
        return dataclasses.replace(self, batch=batch, heads=heads, key_heads=keys, length=length)

    def inputs(self, dtype: torch.dtype) -> Inputs:
        tokens = (self.batch, self.length)
        q, k = F.normalize(torch.randn(2, *tokens, self.key_heads, self.dim), dim=-1).to(dtype)
        slopes = torch.logspace(-8 / self.heads, -8, self.heads, base=2)
        inputs = {"q": q, "k": k, "v": torch.randn(*tokens, self.heads, self.dim, dtype=dtype)}
        inputs["log_decay"] = -2 * slopes * torch.rand(*tokens, self.heads)
        if self.delta:
            inputs["beta"] = torch.rand(*tokens, self.heads)
        return {name: x.transpose(1, 2).requires_grad_() for name, x in inputs.items()}

    def needed_work(self) -> dict[str, tuple[float, float]]:
        """Forward moves q, k, v and out. Backward moves q, k, v and four gradients."""
        of_head = self.batch * self.length * self.dim
        product, keys, values = (
            2 * of_head * self.heads * self.dim,
            2 * of_head * self.key_heads,
            2 * of_head * self.heads,
        )
        forward, both = (3, 11) if self.delta else (2, 7)
        return {
            "forward_ms": (forward * product, 2 * keys + 2 * values),
            "ms": (both * product, 6 * keys + 5 * values),
        }

    def definition(self, x: Inputs) -> Tensor:
        """The quadratic formula within a block. Only the operands of matmuls have the inputs' dtype."""
        dtype = x["q"].dtype
        wide = torch.promote_types(dtype, torch.float32)

        def product(a: Tensor, b: Tensor) -> Tensor:
            return a.to(dtype).to(wide) @ b.to(dtype).to(wide)

        group = x["v"].shape[1] // x["q"].shape[1]
        tensors = [x["q"].repeat_interleave(group, 1), x["k"].repeat_interleave(group, 1), x["v"]]
        tensors += [
            x[name].to(wide)[..., None] for name in ("log_decay", "beta" if self.delta else "log_decay")
        ]
        state, blocks = x["q"].new_zeros(self.dim, self.dim), []
        for q, k, written, log_decay, beta in zip(*(each.split(BLOCK, 2) for each in tensors), strict=True):
            faded = log_decay.cumsum(2)
            decay, last = (faded - faded.mT).tril().exp().tril(), faded[:, :, -1:]
            if self.delta:
                overlaps, missing = beta * product(k, k.mT) * decay, written - faded.exp() * product(k, state)
                written = torch.linalg.solve_triangular(
                    overlaps, beta * missing, upper=False, unitriangular=True
                )
            blocks.append(faded.exp() * product(q, state) + product(product(q, k.mT) * decay, written))
            state = last.exp() * state + product(k.mT, (last - faded).exp() * written)
        return torch.cat(blocks, 2).to(dtype)

    def contenders(self) -> dict[str, Callable[[Inputs], Forward]]:
        if not self.has_peers:
            return {"heed": _heed}
        if not self.delta:
            return {
                "heed": _heed,
                "fla-chunk": functools.partial(_peer, "fla.ops.simple_gla", "chunk_simple_gla"),
            }
        modules = {"fla-chunk": "fla.ops.gated_delta_rule", "flash-qla": "flash_qla"}
        peers = {
            name: functools.partial(_peer, module, "chunk_gated_delta_rule")
            for name, module in modules.items()
        }
        return {"heed": _heed, **peers}


def _heed(x: Inputs) -> Forward:
    import heed

    if "beta" in x:
        return lambda: heed.delta_attention(x["q"], x["k"], x["v"], x["beta"], x["log_decay"])
    return lambda: heed.lightning_attention(x["q"], x["k"], x["v"], log_decay=x["log_decay"])


def _peer(module: str, kernel: str, x: Inputs) -> Forward:
    require_gpu(x)
    if module == "flash_qla" and x["q"].shape[3] != 128:
        raise NotImplementedError("it needs heads of 128")
    set_up_tuning()
    os.environ["FLA_FLASH_QLA"] = "0"  # or it would hand the call to the other peer
    attend = getattr(importlib.import_module(module), kernel)
    names = [name for name in ("q", "k", "v", "log_decay", "beta") if name in x]
    return lambda: attend(*(x[name].transpose(1, 2) for name in names), scale=1.0)[0].transpose(1, 2)


CASES = {
    "g1": Gated(4, 32, 16, 8192, 128),
    "g2": Gated(1, 8, 8, 65536, 128),
    "g3": Gated(32, 12, 12, 1024, 64),
    "g4": Gated(4, 16, 16, 8192, 128, delta=False),
    # These have equally many tokens, so their times and peaks show what the length does to a token's cost.
    **{
        f"g-{length // 1024}k": Gated(MOST_TOKENS // length, 8, 8, length, 128, has_peers=False)
        for length in LENGTHS
    },
}
