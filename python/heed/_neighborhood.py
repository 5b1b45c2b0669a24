"""heed.neighborhood_attention and the unfused pair, and their operators in torch.ops.heed."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from heed import _library
from heed._arguments import (
    FLOATS,
    as_bias,
    as_softcap,
    check_floats,
    check_numbers,
    check_tensor,
    dropout_state,
    is_whole,
    refusal,
    whole,
)
from heed._attention import attention
from heed._ops import define, define_softmax, register_autograd, settled, spread

PerAxis = int | Sequence[int]
Flags = bool | Sequence[bool]

_LARGEST = 2**29
# The fields of heed_neighborhood.
_WINDOW = "SymInt[] window, SymInt[] dilation, SymInt[] stride, bool[] causal"
# The fields of heed_neighborhood_call, in its order. The first four have gradients.
_CALL = (
    f"Tensor q, Tensor k, Tensor v, Tensor? relative_bias, Tensor? dropout_state, {_WINDOW}, float? scale, "
    "float dropout, bool deterministic"
)


def neighborhood_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: PerAxis,
    *,
    dilation: PerAxis = 1,
    stride: PerAxis = 1,
    causal: Flags = False,
    relative_bias: Tensor | None = None,
    extra_keys: Tensor | None = None,
    extra_values: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Softmax attention over a window on a grid of 1, 2 or 3 axes, in memory linear in the tokens.

    q is [B, H, *grid, D], k is [B, Hkv, *grid, D] and v is [B, Hkv, *grid, Dv], with any strides. window,
    dilation, stride and causal are one value, or one for each axis.

    Args:
        window: the count of keys, odd or even. At a border it shifts inward and keeps its size.
        dilation: the step between keys. window × dilation must fit an axis that is not causal.
        stride: so many neighbouring queries share a window; at most window.
        causal: the window ends at the query.
        relative_bias: [H, 2 · window - 1, ...], indexed by (key - query) / dilation + window - 1 on each
            axis; it has a gradient.
        extra_keys: [B, Hkv, E, D], which every query sees in the same softmax, with no bias.
        extra_values: [B, Hkv, E, Dv], their values.
        scale: 1/√D by default.
        softcap: a score is softcap · tanh(scale · q·k / softcap), before the bias; an extra key's too.
        dropout: the share of the weights to drop. Pass 0 in evaluation.
        seed: of the dropout; by default it is drawn from PyTorch's generator.
        deterministic: the same bits from every call, gradients included.
        return_lse: also return each query's log-sum-exp, [B, H, *grid] in fp32.

    Returns:
        The output, [B, H, *grid, Dv], or with return_lse a tuple: the output, then lse.
    """
    dtype = check_floats(q, k, v, None, relative_bias)
    check_numbers(scale, dropout, seed)
    shape = _window(q, window, dilation, stride, causal)
    _check_extras(k, v, extra_keys, extra_values)
    q, k, v = (x.to(dtype) for x in (q, k, v))
    state = dropout_state(seed, q.device) if dropout > 0 else None
    call = (q, k, v, as_bias(relative_bias, dtype), state, *shape, scale, dropout, bool(deterministic))
    out, lse = _fused(*call) if softcap is None else _fused_v2(*call, as_softcap(softcap))
    if extra_keys is not None and extra_values is not None and extra_keys.shape[2] > 0:
        extras = q, extra_keys.to(dtype), extra_values.to(dtype)
        other, other_lse = attention(
            *extras,
            scale=scale,
            softcap=softcap,
            dropout=dropout,
            seed=seed,
            deterministic=deterministic,
            return_lse=True,
        )
        shares = torch.stack([lse, other_lse], -1).softmax(-1)
        out = (out * shares[..., :1] + other * shares[..., 1:]).to(dtype)
        lse = torch.logaddexp(lse, other_lse)
    return (out, lse) if return_lse else out


def neighborhood_qk(
    q: Tensor,
    k: Tensor,
    window: PerAxis,
    *,
    dilation: PerAxis = 1,
    stride: PerAxis = 1,
    causal: Flags = False,
    relative_bias: Tensor | None = None,
) -> Any:
    """The unscaled scores of neighborhood_attention, plus the bias: [B, H, *grid, the product of window].

    Slots run row-major from the window's first key. Those past the end of a causal window hold -∞.
    """
    dtype = check_floats(q, k, k, None, relative_bias)
    shape = _window(q, window, dilation, stride, causal)
    return _qk(q.to(dtype), k.to(dtype), as_bias(relative_bias, dtype), *shape)


def neighborhood_av(
    weights: Tensor,
    v: Tensor,
    window: PerAxis,
    *,
    dilation: PerAxis = 1,
    stride: PerAxis = 1,
    causal: Flags = False,
) -> Any:
    """Sums v by weights in the slots of neighborhood_qk, to [B, H, *grid, Dv].

    The weights may be a slice of a larger softmax, and are rounded to the dtype of v.
    """
    check_tensor("v", v, FLOATS, v)
    check_tensor("weights", weights, FLOATS, v)
    shape = _window(weights, window, dilation, stride, causal)
    _window(v, window, dilation, stride, causal)
    dtype = check_floats(v, v, v, None, None)
    return _av(weights.to(dtype), v.to(dtype), *shape)


def _window(x: Tensor, window: Any, dilation: Any, stride: Any, causal: Any) -> list[list[Any]]:
    """The four with a value for each axis. The scores' size follows from them, so they are checked first."""
    if not 4 <= x.dim() <= 6:
        raise refusal(
            "each tensor", "be [batch, heads, *grid, dim] with a grid of 1 to 3 axes", list(x.shape)
        )
    grid = list(x.shape[2:-1])
    result = []
    for name, given in (("window", window), ("dilation", dilation), ("stride", stride), ("causal", causal)):
        values = list(given) if isinstance(given, (tuple, list)) else [given]
        if len(values) not in (1, len(grid)):
            raise refusal(name, f"be one value, or one for each axis of the grid {grid}", repr(given))
        if name == "causal" and not all(value in (False, True) for value in values):
            raise refusal(name, "be True or False on each axis", repr(given))
        if name != "causal" and not all(is_whole(value) and 1 <= value <= _LARGEST for value in values):
            raise refusal(name, f"be a whole number from 1 to {_LARGEST} on each axis", repr(given))
        result.append(
            [bool(x) if name == "causal" else whole(x) for x in values] * (len(grid) // len(values))
        )
    for length, keys, step, _, is_causal in zip(grid, *result, strict=True):
        if keys * step > length and not is_causal:
            found = f"window {keys} with dilation {step} on an axis of length {length}"
            raise refusal("window × dilation", "be at most the length", found)
    return result


def _check_extras(k: Tensor, v: Tensor, keys: Any, values: Any) -> None:
    if keys is None and values is None:
        return
    for name, x, own in (("extra_keys", keys, k), ("extra_values", values, v)):
        check_tensor(name, x, FLOATS, k)
        if x.dim() != 4 or x.shape != (*own.shape[:2], keys.shape[2], own.shape[-1]):
            rule = f"be [{own.shape[0]}, {own.shape[1]}, E, {own.shape[-1]}], with as many keys as values"
            raise refusal(name, rule, list(x.shape))


def _pack_window(shape: Sequence[Sequence[int]]) -> bytes:
    return b"".join(struct.pack("3q", *values, *[0] * (3 - len(values))) for values in shape)


def _pack_call(call: Sequence[Any]) -> bytes:
    numbers = struct.pack("ddq", *settled(call[0], *call[-3:]))
    return _library.pack(call[:5]) + _pack_window(call[5:-3]) + numbers


_fused = define_softmax("neighborhood", "neighborhood_attention", _CALL, 4, _pack_call)
_fused_v2 = define_softmax(
    "neighborhood_v2",
    "neighborhood_attention",
    f"{_CALL}, float softcap",
    4,
    lambda call: _pack_call(call[:-1]) + struct.pack("d", call[-1]),
)


def _scores(
    out: Tensor, q: Tensor, k: Tensor, table: Tensor | None, *shape: Any, unused: float = -math.inf
) -> None:
    arguments = _library.pack([out, q, k, table]) + _pack_window(shape) + struct.pack("d", unused)
    _library.call("heed_neighborhood_scores", out.device, arguments)


def _sum(
    out: Tensor, weights: Tensor, x: Tensor, *shape: Any, table: Tensor | None = None, to_keys: bool = False
) -> None:
    arguments = _library.pack([out, table, weights, x]) + _pack_window(shape) + struct.pack("q", to_keys)
    _library.call("heed_neighborhood_sum", out.device, arguments)


def _run_qk_backward(
    gradients: list[Tensor], wanted: list[bool], d_scores: Tensor, q: Tensor, k: Tensor, _: Any, *shape: Any
) -> None:
    dq, dk, d_table = spread(gradients, wanted)
    if dq is not None or d_table is not None:
        _sum(q.new_empty(q.shape) if dq is None else dq, d_scores, k, *shape, table=d_table)
    if dk is not None:
        _sum(dk, d_scores, q, *shape, to_keys=True)


def _run_av_backward(
    gradients: list[Tensor], wanted: list[bool], d_out: Tensor, weights: Tensor, v: Tensor, *shape: Any
) -> None:
    d_weights, dv = spread(gradients, wanted)
    if d_weights is not None:
        _scores(d_weights, d_out, v, None, *shape, unused=0)
    if dv is not None:
        _sum(dv, weights, d_out, *shape, to_keys=True)


def _pair_gradients(wanted: list[bool], _: Tensor, *inputs: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, is_wanted in zip(inputs, wanted, strict=False) if is_wanted]


def _half_of_pair(
    name: str,
    inputs: str,
    output: Callable[..., Tensor],
    run: Callable[..., None],
    run_backward: Callable[..., None],
) -> Callable[..., Any]:
    count = inputs.count("Tensor")
    forward = define(name, f"({inputs}, {_WINDOW}) -> Tensor", output, run)
    signature = f"(bool[] wanted, Tensor arrived, {inputs}, {_WINDOW}) -> Tensor[]"
    backward = define(f"{name}_backward", signature, _pair_gradients, run_backward)
    register_autograd(name, name, backward, slice(0, count), count)
    return forward


_qk = _half_of_pair(
    "neighborhood_qk",
    "Tensor q, Tensor k, Tensor? relative_bias",
    lambda q, k, table, window, *_: q.new_empty((*q.shape[:-1], math.prod(window))),
    _scores,
    _run_qk_backward,
)
_av = _half_of_pair(
    "neighborhood_av",
    "Tensor weights, Tensor v",
    lambda weights, v, *_: v.new_empty((*weights.shape[:-1], v.shape[-1])),
    _sum,
    _run_av_backward,
)
