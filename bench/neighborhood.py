"""The cases of neighborhood attention, their definition, and how each contender is called at its best."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from bench.softmax import Forward, Inputs

GATHERED = 2**26  # elements of keys that the definition holds at a time
MOST_FLEX_TOKENS = 2**19
MOST_DENSE_MASK_TOKENS = 2**14
VARIANT_WORDS = {"bias": "relative bias", "fp32": "fp32", "pair": "the unfused pair alone, fp32"}


@dataclasses.dataclass(frozen=True)
class Neighborhood:
    """Not causal, with a dilation and a stride of 1. Inputs are [B, H, tokens, D]."""

    batch: int
    grid: tuple[int, ...]
    heads: int
    dim: int
    window: tuple[int, ...]
    flex_tile: tuple[int, ...]
    variant: Literal["bias", "fp32", "pair"] | None = None

    def describe(self) -> str:
        grid, window = (" × ".join(map(str, sizes)) for sizes in (self.grid, self.window))
        shape = f"neighborhood, B {self.batch}, H {self.heads}, {grid}, D {self.dim}, window {window}"
        return shape + (f", {VARIANT_WORDS[self.variant]}" if self.variant else "")

    def shrunk(self, factor: int) -> "Neighborhood":
        batch, heads, *grid = (math.ceil(size / factor) for size in (self.batch, self.heads, *self.grid))
        window = tuple(map(min, grid, self.window))
        return dataclasses.replace(self, batch=batch, heads=heads, grid=tuple(grid), window=window)

    def inputs(self, dtype: torch.dtype) -> Inputs:
        """`places` says where on the grid each token lies, row-major."""
        tokens, dtype = math.prod(self.grid), torch.float32 if self.variant in ("fp32", "pair") else dtype
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys("qkv", (self.batch, self.heads, tokens, self.dim))
        if self.variant == "bias":
            shapes["table"] = (1, self.heads, *(2 * keys - 1 for keys in self.window))
        inputs = {name: torch.randn(shape, dtype=dtype, requires_grad=True) for name, shape in shapes.items()}
        return {**inputs, "places": torch.arange(tokens)[None, None]}

    def needed_work(self) -> dict[str, tuple[float, float]]:
        """Each of the pair's two products and four gradients moves the scores and two tensors of tokens."""
        queries, keys = self.batch * self.heads * math.prod(self.grid), math.prod(self.window)
        product = 2 * queries * keys * self.dim
        if self.variant == "pair":
            moved = 4 * queries * (keys + 2 * self.dim)
            return {"forward_ms": (2 * product, 2 * moved), "ms": (6 * product, 6 * moved)}
        tensor = queries * self.dim * (4 if self.variant == "fp32" else 2)
        return {"forward_ms": (2 * product, 4 * tensor), "ms": (7 * product, 12 * tensor)}

    def neighbors(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """Two [queries, keys of a window]: each key's place, and its entry in a flattened table."""
        keys = entries = places.new_zeros(len(places), 1)
        for at, length, size in zip(
            torch.unravel_index(places, self.grid), self.grid, self.window, strict=True
        ):
            own = (at - size // 2).clamp(0, length - size)[:, None] + torch.arange(size, device=places.device)
            keys = (keys[..., None] * length + own[:, None]).flatten(1)
            entries = (entries[..., None] * (2 * size - 1) + (own - at[:, None] + size - 1)[:, None]).flatten(
                1
            )
        return keys, entries

    def definition(self, x: Inputs) -> Tensor:
        """Gathers each query's keys, a few queries at a time. Their gradients add up in at least fp32."""
        dtype, places = x["q"].dtype, x["places"][0, 0]
        wide = {name: x[name].to(torch.promote_types(dtype, torch.float32)) for name in x if name != "places"}
        token_at = places.argsort()

        def attend(q: Tensor, own_places: Tensor) -> Tensor:
            keys, entries = self.neighbors(own_places)
            k, v = (wide[name][:, :, token_at[keys]].to(dtype) for name in "kv")
            weights = (k @ q[..., None])[..., 0]
            if self.variant != "pair":
                bias = wide["table"].flatten(2)[:, :, entries].to(dtype) if "table" in x else 0
                weights = (weights * self.dim**-0.5 + bias).softmax(-1)
            return (weights[..., None, :] @ v)[..., 0, :]

        count = max(1, GATHERED // (self.batch * math.prod(self.window) * self.dim))
        parts = zip(x["q"].split(count, 2), places.split(count), strict=True)
        return torch.cat([checkpoint(attend, *part, use_reentrant=False) for part in parts], 2)

    def contenders(self) -> dict[str, Callable[[Inputs], Forward]]:
        chosen = {"heed": _heed} if self.variant else CONTENDERS
        return {name: functools.partial(prepare, self) for name, prepare in chosen.items()}


def _heed(case: Neighborhood, x: Inputs) -> Forward:
    import heed

    def forward() -> Any:
        q, k, v = (x[name].unflatten(2, case.grid) for name in "qkv")
        if case.variant == "pair":
            return heed.neighborhood_av(heed.neighborhood_qk(q, k, case.window), v, case.window).flatten(
                2, -2
            )
        table = x["table"].squeeze(0) if "table" in x else None
        return heed.neighborhood_attention(q, k, v, case.window, relative_bias=table).flatten(2, -2)

    return forward


def in_tiles(case: Neighborhood, tokens: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
    """The places of tokens that lie tile by tile, and FlexAttention's mask for them."""
    tile = tuple(map(math.gcd, case.flex_tile, case.grid))
    counts = [length // size for length, size in zip(case.grid, tile, strict=True)]

    def coordinate(token: Tensor, axis: int) -> Tensor:
        outer = token // math.prod([*counts[axis + 1 :], *tile]) % counts[axis]
        return outer * tile[axis] + token // math.prod(tile[axis + 1 :]) % tile[axis]

    def sees(b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = key >= 0
        for axis, (length, size) in enumerate(zip(case.grid, case.window, strict=True)):
            slot = coordinate(key, axis) - (coordinate(query, axis) - size // 2).clamp(0, length - size)
            seen = seen & (slot >= 0) & (slot < size)
        return seen

    steps = [coordinate(tokens, axis) * math.prod(case.grid[axis + 1 :]) for axis in range(len(tile))]
    return torch.stack(steps).sum(0), sees


def _flex(case: Neighborhood, x: Inputs) -> Forward:
    """It is given tokens that already lie tile by tile, which a model would have to arrange."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    if not x["q"].is_cuda:
        raise NotImplementedError("its backward needs a GPU")
    if math.prod(case.grid) > MOST_FLEX_TOKENS:
        raise TimeoutError("building its block mask visits every pair of tokens")
    x["places"], sees = in_tiles(case, x["places"])
    tokens = math.prod(case.grid)
    # Compiling saves the memory of a dense mask, but takes many minutes for a mask of few blocks.
    build: Any = create_block_mask if tokens <= MOST_DENSE_MASK_TOKENS else torch.compile(create_block_mask)
    blocks = build(sees, None, None, tokens, tokens, x["q"].device)
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(x["q"], x["k"], x["v"], block_mask=blocks)


def _natten(case: Neighborhood, x: Inputs) -> Forward:
    """It takes [B, *grid, H, D], so the inputs are laid out that way beforehand."""
    import natten

    for name in "qkv":
        x[name] = x[name].detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_()
    attend = getattr(natten, f"na{len(case.grid)}d")

    def forward() -> Any:
        heads_last = (x[name].transpose(1, 2).unflatten(1, case.grid) for name in "qkv")
        return attend(*heads_last, kernel_size=case.window).flatten(1, -3).transpose(1, 2)

    return forward


CONTENDERS: dict[str, Callable[[Neighborhood, Inputs], Forward]] = {
    "heed": _heed,
    "flex": _flex,
    "natten": _natten,
}

_PLAIN = {
    "n1": Neighborhood(4, (16384,), 16, 64, (511,), (128,)),
    "n2": Neighborhood(8, (128, 128), 8, 64, (13, 13), (8, 16)),
    "n3": Neighborhood(64, (56, 56), 4, 32, (7, 7), (8, 8)),
    "n4": Neighborhood(1, (5, 256, 256), 8, 32, (5, 5, 5), (1, 8, 16)),
    "n5": Neighborhood(1, (16, 256, 256), 8, 32, (3, 5, 5), (2, 8, 8)),
    "n6": Neighborhood(1, (1024, 1024), 8, 32, (9, 9), (8, 16)),
    "n7": Neighborhood(1, (16, 64, 64), 8, 64, (7, 15, 15), (2, 8, 8)),
}
CASES = {
    **_PLAIN,
    **{f"{name}-bias": dataclasses.replace(case, variant="bias") for name, case in _PLAIN.items()},
    "n4-fp32": dataclasses.replace(_PLAIN["n4"], variant="fp32"),
    "n4-pair": dataclasses.replace(_PLAIN["n4"], variant="pair"),
}
