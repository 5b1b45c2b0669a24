"""The cases of softmax attention, their definition, and how each contender is called at its best."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Inputs = dict[str, Tensor]
Forward = Callable[[], Tensor]

TABLE_RADIUS = 128
BIAS_WORDS = {
    "each": "bias B × H × M × N",
    "shared": "bias H × M × N",
    "table": "relative table",
    "alibi": "ALiBi",
}


@dataclasses.dataclass(frozen=True)
class Softmax:
    batch: int
    heads: int
    queries: int
    keys: int
    dim: int
    causal: bool = False
    bias: Literal["each", "shared", "table", "alibi"] | None = None

    def describe(self) -> str:
        shape = f"B {self.batch}, H {self.heads}, {self.queries} × {self.keys}, D {self.dim}"
        return shape + ", causal" * self.causal + (f", {BIAS_WORDS[self.bias]}" if self.bias else "")

    def shrunk(self, factor: int) -> "Softmax":
        sizes = {
            name: math.ceil(getattr(self, name) / factor) for name in ("batch", "heads", "queries", "keys")
        }
        return dataclasses.replace(self, **sizes)

    def inputs(self, dtype: torch.dtype) -> Inputs:
        """Each has its heads on axis 1. Those that require a gradient get one."""
        shapes: dict[str, tuple[int, ...]] = {
            name: (self.batch, self.heads, self.queries if name == "q" else self.keys, self.dim)
            for name in "qkv"
        }
        if self.bias in ("each", "shared"):
            shapes["bias"] = (self.batch if self.bias == "each" else 1, self.heads, self.queries, self.keys)
        if self.bias == "table":
            shapes["table"] = (1, self.heads, 2 * TABLE_RADIUS + 1)
        inputs = {name: torch.randn(shape, dtype=dtype, requires_grad=True) for name, shape in shapes.items()}
        if self.bias == "alibi":
            inputs["slopes"] = torch.logspace(-8 / self.heads, -8, self.heads, base=2)[None]
        return inputs

    def needed_work(self) -> dict[str, tuple[float, float]]:
        """The operations and the bytes of traffic that no kernel can avoid, in bf16."""
        seen = 1 - (self.queries - 1) / (2 * self.keys) if self.causal else 1
        pairs = self.heads * self.queries * self.keys
        product = 2 * self.batch * pairs * seen * self.dim
        rows = 2 * 2 * self.batch * self.heads * (self.queries + self.keys) * self.dim  # q, k, v and out
        bias = 2 * pairs * {"each": self.batch, "shared": 1}.get(self.bias or "", 0)
        return {
            "forward_ms": (2 * product, rows + seen * bias),
            "ms": (7 * product, 3 * rows + (2 * seen + 1) * bias),
        }

    def distances(self, device: torch.device) -> Tensor:
        """[M, N]: how far each key lies after its query."""
        keys = torch.arange(self.keys, device=device)
        return keys - keys[self.keys - self.queries :, None]

    def definition(self, x: Inputs) -> Tensor:
        scores: Tensor = x["q"] @ x["k"].mT * self.dim**-0.5 + _dense_bias(self, x)()
        return scores.softmax(-1) @ x["v"]

    def contenders(self) -> dict[str, Callable[[Inputs], Forward]]:
        return {name: functools.partial(prepare, self) for name, prepare in CONTENDERS.items()}


def _dense_bias(case: Softmax, x: Inputs) -> Forward:
    """Builds the bias and the causal mask as one tensor. What is constant is built outside the timing."""
    dtype = x["q"].dtype
    distances = case.distances(x["q"].device)
    hidden = distances > 0

    def masked(bias: Tensor) -> Tensor:
        return (bias.masked_fill(hidden, -math.inf) if case.causal else bias).to(dtype)

    if "bias" in x:
        return lambda: masked(x["bias"])
    if "table" in x:
        columns = distances.clamp(-TABLE_RADIUS, TABLE_RADIUS) + TABLE_RADIUS
        return lambda: masked(x["table"].float()[:, :, columns])
    constant = masked(
        -x["slopes"][..., None, None] * distances.abs()
        if "slopes" in x
        else torch.zeros_like(distances, dtype=dtype)
    )
    return lambda: constant


def _heed(case: Softmax, x: Inputs) -> Forward:
    import heed

    slopes = x["slopes"][0] if "slopes" in x else None

    def forward() -> Any:
        table = x["table"].squeeze(0) if "table" in x else None
        return heed.attention(
            x["q"],
            x["k"],
            x["v"],
            bias=x.get("bias"),
            relative_bias=table,
            alibi_slopes=slopes,
            causal=case.causal,
        )

    return forward


def _sdpa(backend: SDPBackend, case: Softmax, x: Inputs) -> Forward:
    needs_bias = case.bias or (case.causal and case.queries != case.keys)  # is_causal is aligned top-left
    bias = _dense_bias(case, x) if needs_bias else None

    def forward() -> Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                x["q"], x["k"], x["v"], bias() if bias else None, is_causal=case.causal and not bias
            )

    return forward


def _flex(case: Softmax, x: Inputs) -> Forward:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    q, k, v, *terms = x.values()
    term, offset, causal = terms[0] if terms else q, case.keys - case.queries, case.causal

    def distance(i: Tensor, j: Tensor) -> Tensor:
        return j - i - offset

    score_mods: dict[str | None, Any] = {
        None: None,
        "each": lambda score, b, h, i, j: score + term[b, h, i, j],
        "shared": lambda score, b, h, i, j: score + term[0, h, i, j],
        "table": lambda score, b, h, i, j: (
            score + term[0, h, distance(i, j).clamp(-TABLE_RADIUS, TABLE_RADIUS) + TABLE_RADIUS]
        ),
        "alibi": lambda score, b, h, i, j: (
            score + term[0, h] * (distance(i, j) if causal else -distance(i, j).abs())
        ),
    }
    blocks = None
    if case.causal:
        blocks = create_block_mask(
            lambda b, h, i, j: distance(i, j) <= 0, None, None, case.queries, case.keys, q.device
        )
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(q, k, v, score_mod=score_mods[case.bias], block_mask=blocks)


def _flash_attn(case: Softmax, x: Inputs) -> Forward:
    # FlashAttention-4 installs a package of the same name, without this module.
    from flash_attn.flash_attn_interface import flash_attn_func

    if case.bias not in (None, "alibi"):
        raise NotImplementedError("it takes no bias but ALiBi")
    slopes = x["slopes"][0] if "slopes" in x else None
    return lambda: flash_attn_func(
        *(x[name].transpose(1, 2) for name in "qkv"), causal=case.causal, alibi_slopes=slopes
    ).transpose(1, 2)


def _flash_attn_4(case: Softmax, x: Inputs) -> Forward:
    from flash_attn.cute import flash_attn_func

    if case.bias:
        raise NotImplementedError("it takes no bias")
    return lambda: flash_attn_func(*(x[name].transpose(1, 2) for name in "qkv"), causal=case.causal)[
        0
    ].transpose(1, 2)


CONTENDERS: dict[str, Callable[[Softmax, Inputs], Forward]] = {
    "heed": _heed,
    "sdpa-cudnn": functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "sdpa-flash": functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    "sdpa-efficient": functools.partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION),
    "flex": _flex,
    "flash-attn": _flash_attn,
    "flash-attn-4": _flash_attn_4,
}

CASES = {
    "f1": Softmax(4, 16, 4096, 4096, 128, causal=True),
    "f2": Softmax(32, 12, 1024, 1024, 64, causal=True),
    "f3": Softmax(2, 16, 8192, 8192, 128),
    "f4": Softmax(16, 16, 2048, 2048, 64),  # b2 and b3 without their bias, to show what it costs
    "b1": Softmax(2, 16, 4000, 4096, 64, causal=True, bias="each"),
    "b2": Softmax(16, 16, 2048, 2048, 64, bias="shared"),
    "b3": Softmax(16, 16, 2048, 2048, 64, bias="table"),
    "b4": Softmax(256, 8, 384, 384, 32, bias="shared"),
    "b5": Softmax(4, 16, 4096, 4096, 128, causal=True, bias="alibi"),
}
