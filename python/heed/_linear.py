"""heed.lightning_attention and heed.delta_attention, and their operators in torch.ops.heed."""

import struct
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from heed import _library
from heed._arguments import FLOATS, INTEGERS, as_rows, check_floats, check_optional, check_tensor, refusal
from heed._ops import define, define_backward, empty_rows, register_autograd

# The fields of heed_lightning_call, in its order. The first five have gradients.
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? slopes, Tensor? initial_state, Tensor? documents, bool causal, "
    "bool normalize, float scale"
)
# Those of heed_lightning_v2_call, with log_decay among the tensors that have gradients.
_V2_CALL = _CALL.replace("initial_state,", "initial_state, Tensor? log_decay,")
# Those of heed_delta_call. The first six have gradients.
_DELTA_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor beta, Tensor? log_decay, Tensor? initial_state, Tensor? documents, "
    "float scale"
)
_OPTIONS = struct.Struct("qqd")


def lightning_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor | None = None,
    *,
    causal: bool = True,
    scale: float = 1.0,
    normalize: bool = False,
    documents: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
    log_decay: Tensor | None = None,
) -> Any:
    """o[t] = scale · Σ exp(-slope · |t - u|) · (q[t]·k[u]) · v[u], in time and memory linear in the length.

    q is [B, H, M, D], k is [B, Hkv, N, D] and v is [B, Hkv, N, Dv], with any strides. The axes of a grid may
    stand in place of M or N, and count as one, row by row. M and N may differ only without causal, slopes
    and documents.

    Args:
        slopes: [H] or [H, 1, 1], at least 0; they have a gradient. None is no decay.
        causal: sums over u ≤ t. Otherwise it sums over all u, and has no state.
        scale: multiplies q·k.
        normalize: divides by the same sum with v replaced by 1, plus 1e-6; for positive q and k.
        documents: [B, N]; the state is reset wherever the id changes.
        initial_state: what an earlier call returned: fp32 [B, H, D, Dv], with one more column under
            normalize. It has a gradient.
        return_state: also return the state after the last token, which has a gradient.
        log_decay: [B, H, N], from -inf to 0; it has a gradient. The state shrinks by
            exp(log_decay[t] - slope) before token t is added, as in Mamba-2. It needs causal.

    Returns:
        The output, [B, H, M, Dv], or with return_state a tuple: the output, then the state.
    """
    heads = _checked_heads(q, k, v, scale, documents, initial_state)
    check_optional("slopes", slopes, FLOATS, q)
    if slopes is not None and slopes.shape[1:] == (1, 1):
        slopes = slopes[:, 0, 0]

    first, last = (bool(return_state), *heads, slopes, initial_state), (bool(causal), bool(normalize), scale)
    if log_decay is None:
        out, state = _forward_op(*first, documents, *last)
    else:
        out, state = _v2_op(*first, _gate("log_decay", log_decay, q), documents, *last)
    return _result(out, state, q, return_state)


def delta_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    log_decay: Tensor | None = None,
    *,
    scale: float = 1.0,
    documents: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """The gated delta rule: each key replaces a share beta of what the state holds for it with its value.

        S' = exp(log_decay[t]) · S[t-1]
        S[t] = S' + k[t]ᵀ · beta[t] · (v[t] - k[t] S')
        o[t] = scale · q[t] S[t]

    q and k are [B, Hk, N, D] and v is [B, H, N, Dv], with any strides, where Hk divides H. Keys should have a
    length of at most 1: they are not normalised here. The axes of a grid may stand in place of N.

    Args:
        beta: [B, H, N], from 0 to 2; it has a gradient.
        log_decay: [B, H, N], from -inf to 0; it has a gradient. None is no decay.
        scale: multiplies the output.
        documents: [B, N]; the state is reset wherever the id changes.
        initial_state: what an earlier call returned: fp32 [B, H, D, Dv]. It has a gradient.
        return_state: also return the state after the last token, which has a gradient.

    Returns:
        The output, [B, H, N, Dv], or with return_state a tuple: the output, then the state.
    """
    heads = _checked_heads(q, k, v, scale, documents, initial_state)
    check_tensor("beta", beta, FLOATS, q)
    gates = (_gate("beta", beta, q), _gate("log_decay", log_decay, q))
    out, state = _delta_op(bool(return_state), *heads, *gates, initial_state, documents, scale)
    return _result(out, state, q, return_state)


def _checked_heads(
    q: Tensor, k: Tensor, v: Tensor, scale: float, documents: Tensor | None, initial_state: Tensor | None
) -> list[Tensor]:
    dtype = check_floats(q, k, v, None, None)
    check_optional("initial_state", initial_state, (torch.float32,), q)
    check_optional("documents", documents, INTEGERS, q)
    if not isinstance(scale, (float, Real)):
        raise refusal("scale", "be a number", repr(scale))
    return [as_rows(x, dtype) for x in (q, k, v)]


def _gate(name: str, x: Tensor | None, q: Tensor) -> Tensor | None:
    check_optional(name, x, FLOATS, q)
    return x.flatten(2) if x is not None and x.dim() > 3 and x.shape[2:] == q.shape[2:-1] else x


def _result(out: Tensor, state: Tensor, q: Tensor, return_state: bool) -> Any:
    if q.dim() > 4:
        out = out.unflatten(2, q.shape[2:-1])
    return (out, state) if return_state else out


def _define(
    name: str, fields: str, differentiable: int, pack_call: Callable[[Sequence[Any]], bytes]
) -> Callable[..., Any]:
    """Makes an operator for out and state. `fields` start with the tensors, those with gradients first."""
    is_delta = name == "delta"

    def outputs(return_state: bool, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        out, normalize = (
            (empty_rows(v, v.shape[3]), False) if is_delta else (empty_rows(q, v.shape[3]), rest[-2])
        )
        shape = (*out.shape[:2], q.shape[3], v.shape[3] + normalize) if return_state else (0,)
        return out, q.new_empty(shape, dtype=torch.float32)

    def run(results: Sequence[Tensor], return_state: bool, *call: Any) -> None:
        out, state = results
        written = _library.pack([out, state if return_state else None])
        _library.call(f"heed_{name}_forward", out.device, written + pack_call(call))

    def gradients(wanted: Any, d_out: Tensor, d_state: Tensor, return_state: bool, *call: Any) -> Any:
        return backward(wanted, d_out, d_state if return_state else None, *call)

    forward = define(name, f"(bool return_state, {fields}) -> (Tensor, Tensor)", outputs, run)
    backward = define_backward(name, "Tensor d_out, Tensor? d_state", fields, differentiable, pack_call)
    public_name = "delta_attention" if is_delta else "lightning_attention"
    register_autograd(name, public_name, gradients, slice(1, 1 + fields.count("Tensor")), differentiable)
    return forward


def _pack_call(call: Sequence[Any]) -> bytes:
    return _library.pack(call[:6]) + _OPTIONS.pack(*call[6:])


def _pack_v2_call(call: Sequence[Any]) -> bytes:
    return _pack_call((*call[:5], *call[6:])) + _library.pack(call[5:6])


def _pack_delta_call(call: Sequence[Any]) -> bytes:
    return _library.pack(call[:-1]) + struct.pack("d", call[-1])


_forward_op = _define("lightning", _CALL, 5, _pack_call)
_v2_op = _define("lightning_v2", _V2_CALL, 6, _pack_v2_call)
_delta_op = _define("delta", _DELTA_CALL, 6, _pack_delta_call)
