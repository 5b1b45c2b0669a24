from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from heed import _ops
from heed._arguments import (
    FLOATS,
    INTEGERS,
    as_bias,
    as_rows,
    as_softcap,
    check_floats,
    check_numbers,
    check_optional,
    dropout_state,
    is_whole,
    refusal,
    whole,
)

_LARGEST_HEAD = 256


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    bias: Tensor | None = None,
    relative_bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    mask: Tensor | None = None,
    key_lengths: Tensor | None = None,
    documents: Tensor | None = None,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_weights: bool = False,
) -> Any:
    """softmax(scale · q·kᵀ + bias) · v, in memory linear in the length.

    q is [B, H, M, D], k is [B, Hkv, N, D] and v is [B, Hkv, N, Dv], with any strides. The axes of a grid may
    stand in place of M or N, and count as one, row by row. Query i is at position t = i + N - M among the
    keys. Biases add up, masks intersect, and a query that sees no key gives 0.

    Args:
        bias: broadcasts to [B, H, M, N]; it has a gradient.
        relative_bias: [H, 2R + 1]; adds table[h, clamp(j - t, -R, R) + R], and has a gradient.
        alibi_slopes: [H]; adds -slope[h] · |j - t|.
        mask: boolean, broadcasts to [B, H, M, N]; True is seen.
        key_lengths: [B]; key j is seen when j < key_lengths[b].
        documents: [B, N], non-decreasing ids; a query sees the keys that have its id.
        causal: key j is seen when j ≤ t.
        window: (left, right); key j is seen when t - left ≤ j ≤ t + right. None is no limit.
        scale: 1/√D by default.
        softcap: a score is softcap · tanh(scale · q·k / softcap), before biases and masks.
        sinks: [H]; one more score in each row's softmax, with no value. It has a gradient.
        dropout: the share of the weights to drop. Pass 0 in evaluation.
        seed: of the dropout; by default it is drawn from PyTorch's generator.
        deterministic: the same bits from every call, gradients included.
        return_lse: also return each row's log-sum-exp, [B, H, M] in fp32.
        return_weights: also return the [B, H, M, N] weights, after dropout. This is slow.

    Returns:
        The output, [B, H, M, Dv], or with a return_* flag a tuple: the output, then lse, then the weights.
    """
    dtype = check_floats(q, k, v, bias, relative_bias, sinks)
    check_optional("alibi_slopes", alibi_slopes, FLOATS, q)
    if alibi_slopes is not None and alibi_slopes.requires_grad and torch.is_grad_enabled():
        raise refusal("alibi_slopes", "be constant (relative_bias can be learned)", "requires_grad=True")
    check_optional("mask", mask, (torch.bool,), q)
    check_optional("key_lengths", key_lengths, INTEGERS, q)
    check_optional("documents", documents, INTEGERS, q)
    check_numbers(scale, dropout, seed)
    # The weights take several calls. fp32 sends them all to one kernel, which draws one dropout mask.
    working = torch.float32 if return_weights else dtype
    grid = q.shape[2:-1]
    q, k, v = (as_rows(x, working) for x in (q, k, v))
    biases = as_bias(bias, working), as_bias(relative_bias, working)
    sinks = as_bias(sinks, working)
    # With dropout a call without gradients may be repeated with them, as checkpointing does.
    training = dropout > 0 or (
        torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, *biases, sinks))
    )
    state = dropout_state(seed, q.device) if dropout > 0 else None
    tensors = (alibi_slopes, mask, key_lengths, documents, state)
    options = (bool(causal), *_window_sides(window), scale, dropout, bool(deterministic), bool(training))

    def attend(values: Tensor) -> Any:
        if softcap is None and sinks is None:
            return _ops.attention(q, k, values, *biases, *tensors, *options)
        return _ops.attention_v2(q, k, values, *biases, sinks, *tensors, *options, as_softcap(softcap))

    out, lse = attend(v)
    if len(grid) > 1:
        out, lse = out.unflatten(2, grid), lse.unflatten(2, grid)
    results = [out if working == dtype else out.to(dtype)]
    if return_lse:
        results.append(lse)
    if return_weights:
        results.append(_weights(lambda values: attend(values)[0], k).to(dtype))
    return tuple(results) if len(results) > 1 else results[0]


def alibi_slopes(heads: int, *, device: torch.device | str | None = None) -> Tensor:
    """ALiBi's slopes, [heads] in fp32. Past a power of two come every other one of the next power's."""
    if not is_whole(heads) or heads < 1:
        raise ValueError(f"alibi_slopes: heads must be a whole number from 1, got {heads!r}")
    power = 1 << (int(heads).bit_length() - 1)
    steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
    return torch.tensor([2 ** (-4 * step / power) for step in steps], dtype=torch.float32, device=device)


def _weights(attend: Callable[[Tensor], Tensor], k: Tensor) -> Tensor:
    """The output for an identity v, a head's width of columns at a time. Each block is a view of `band`."""
    batch, heads, keys, _ = k.shape
    if keys == 0:
        return attend(k)[..., :0]
    band = torch.nn.functional.pad(
        torch.eye(_LARGEST_HEAD, dtype=k.dtype, device=k.device), (0, 0, keys, keys)
    )
    blocks = [
        band[keys - first : 2 * keys - first, : keys - first] for first in range(0, keys, _LARGEST_HEAD)
    ]
    return torch.cat([attend(block.expand(batch, heads, -1, -1)) for block in blocks], -1)


def _window_sides(window: Any) -> tuple[int, int]:
    """(left, right) as the kernels take them, with -1 for no limit."""
    if window is None:
        return -1, -1
    is_pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not is_pair or not all(side is None or (is_whole(side) and side >= 0) for side in window):
        raise refusal(
            "window", "be (left, right), each a count of keys from 0 or None for no limit", repr(window)
        )
    left, right = (-1 if side is None or side >= 2**62 else whole(side) for side in window)
    return left, right
