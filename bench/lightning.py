"""The cases of lightning attention, their definition, and how each contender is called at its best."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench.softmax import Forward, Inputs

BLOCK = 256  # tokens that the definition takes at a time
MOST_TOKENS = 2**20
LENGTHS = (4096, 16384, 65536, 262144, MOST_TOKENS)


@dataclasses.dataclass(frozen=True)
class Lightning:
    """Causal, with ALiBi's slopes and a scale of 1."""

    batch: int
    heads: int
    length: int
    dim: int
    fp32: bool = False
    has_peers: bool = True
    fp16: bool = False
    trains_slopes: bool = False

    def describe(self) -> str:
        options = ", fp32" * self.fp32 + ", fp16" * self.fp16 + ", trained slopes" * self.trains_slopes
        return f"lightning, B {self.batch}, H {self.heads}, {self.length}, D {self.dim}{options}"

    def shrunk(self, factor: int) -> "Lightning":
        batch, heads, length = (math.ceil(size / factor) for size in (self.batch, self.heads, self.length))
        return dataclasses.replace(self, batch=batch, heads=heads, length=length)

    def inputs(self, dtype: torch.dtype) -> Inputs:
        shape = (self.batch, self.heads, self.length, self.dim)
        if self.fp16 and dtype == torch.bfloat16:
            dtype = torch.float16
        dtype = torch.float32 if self.fp32 else dtype
        inputs = {name: torch.randn(shape, dtype=dtype, requires_grad=True) for name in "qkv"}
        slopes = torch.logspace(-8 / self.heads, -8, self.heads, base=2)[None]
        return {**inputs, "slopes": slopes.requires_grad_(self.trains_slopes)}

    def needed_work(self) -> dict[str, tuple[float, float]]:
        """Forward moves q, k, v and out. Backward moves q, k, v and four gradients."""
        elements = self.batch * self.heads * self.length * self.dim
        product, tensor = 2 * elements * self.dim, elements * (4 if self.fp32 else 2)
        return {"forward_ms": (2 * product, 4 * tensor), "ms": (7 * product, 11 * tensor)}

    def definition(self, x: Inputs) -> Tensor:
        """The quadratic formula within a block. Earlier blocks come through the state, in at least fp32."""
        dtype = x["q"].dtype
        wide = torch.promote_types(dtype, torch.float32)
        steps = torch.arange(BLOCK, device=x["q"].device, dtype=wide)[:, None]
        slopes = x["slopes"][..., None, None]
        pairs = (-slopes * (steps - steps.T).abs()).exp().tril().to(dtype)
        reads, writes = (-slopes * (steps + 1)).exp(), (-slopes * (BLOCK - 1 - steps)).exp()
        state = steps.new_zeros(self.dim, self.dim)
        blocks = []
        for q, k, v in zip(*(x[name].split(BLOCK, 2) for name in "qkv"), strict=True):
            rows = q.shape[2]
            earlier = (reads[:, :, :rows] * q) @ state
            blocks.append((q @ k.mT * pairs[:, :, :rows, :rows]) @ v + earlier.to(dtype))
            if rows == BLOCK:
                state = reads[:, :, -1:] * state + (writes * k).mT @ v.to(wide)
        return torch.cat(blocks, 2)

    def contenders(self) -> dict[str, Callable[[Inputs], Forward]]:
        return CONTENDERS if self.has_peers else {"heed": _heed}


def _heed(x: Inputs) -> Forward:
    import heed

    return lambda: heed.lightning_attention(x["q"], x["k"], x["v"], x["slopes"].squeeze(0))


def _fla(kernel: str, x: Inputs) -> Forward:
    """It would copy any layout but [B, L, H, D], so the inputs are laid out that way beforehand."""
    require_gpu(x)
    set_up_tuning()
    from fla.ops import simple_gla

    for name in "qkv":
        x[name] = x[name].detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
    attend: Any = functools.partial(getattr(simple_gla, kernel), g_gamma=-x["slopes"][0], scale=1.0)
    return lambda: attend(*(x[name].transpose(1, 2) for name in "qkv"))[0].transpose(1, 2)


def _lightning_2(x: Inputs) -> Forward:
    require_gpu(x)
    from lightning_attn.ops import lightning_attn_func

    slopes = x["slopes"].view(-1, 1, 1)
    return lambda: lightning_attn_func(x["q"], x["k"], x["v"], slopes)


def require_gpu(x: Inputs) -> None:
    if not x["q"].is_cuda:
        raise NotImplementedError("it needs a GPU")


def set_up_tuning() -> None:
    """flash-linear-attention tries about a hundred tilings for a call, by default for 125 ms each."""
    from triton import runtime, testing

    os.environ["FLA_CACHE_RESULTS"] = "0"  # or it would take the tiles that it chose for another case
    runtime.Autotuner.do_bench = staticmethod(functools.partial(testing.do_bench, warmup=2, rep=10))


CONTENDERS: dict[str, Callable[[Inputs], Forward]] = {
    "heed": _heed,
    "fla-chunk": functools.partial(_fla, "chunk_simple_gla"),
    "fla-fused": functools.partial(_fla, "fused_chunk_simple_gla"),
    "lightning-2": _lightning_2,
}

CASES = {
    "l1": Lightning(8, 10, 3000, 64),
    "l2": Lightning(4, 16, 8192, 128),
    "l3": Lightning(1, 16, 131072, 128),
    "l4": Lightning(32, 12, 1024, 64),
    "l1-fp32": Lightning(8, 10, 3000, 64, fp32=True),
    "g5": Lightning(4, 16, 8192, 128, has_peers=False, trains_slopes=True),
    "g6": Lightning(4, 16, 8192, 128, has_peers=False, fp16=True),
    "g7": Lightning(4, 8, 8192, 256),
    # These have equally many tokens, so their times and peaks show what the length does to a token's cost.
    **{
        f"l-{length // 1024}k": Lightning(MOST_TOKENS // length, 8, length, 128, has_peers=False)
        for length in LENGTHS
    },
}
