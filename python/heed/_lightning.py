"""heed.lightning_attention, and its operators in torch.ops.heed."""

import struct
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from heed import _library
from heed._arguments import FLOATS, INTEGERS, check_optional, refusal
from heed._attention import as_rows, check_floats
from heed._ops import define, define_backward, empty_rows, register_autograd

# The fields of heed_lightning_call, in its order. The first five have gradients.
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? slopes, Tensor? initial_state, Tensor? documents, bool causal, "
    "bool normalize, float scale"
)
_GRADIENTS, _TENSORS = 5, 6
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

    Returns:
        The output, [B, H, M, Dv], or with return_state a tuple: the output, then the state.
    """
    dtype = check_floats(q, k, v, None, None)
    check_optional("slopes", slopes, FLOATS, q)
    check_optional("initial_state", initial_state, (torch.float32,), q)
    check_optional("documents", documents, INTEGERS, q)
    if not isinstance(scale, (float, Real)):
        raise refusal("scale", "be a number", repr(scale))
    if slopes is not None and slopes.shape[1:] == (1, 1):
        slopes = slopes[:, 0, 0]

    tensors = (*(as_rows(x, dtype) for x in (q, k, v)), slopes, initial_state, documents)
    out, state = _forward_op(bool(return_state), *tensors, bool(causal), bool(normalize), scale)
    if q.dim() > 4:
        out = out.unflatten(2, q.shape[2:-1])
    return (out, state) if return_state else out


def _pack_call(call: Sequence[Any]) -> bytes:
    return _library.pack(call[:_TENSORS]) + _OPTIONS.pack(*call[_TENSORS:])


def _forward_outputs(return_state: bool, *call: Any) -> tuple[Tensor, Tensor]:
    q, _, v, *_, normalize, _ = call
    shape = (*q.shape[:2], q.shape[3], v.shape[3] + normalize) if return_state else (0,)
    return empty_rows(q, v.shape[3]), q.new_empty(shape, dtype=torch.float32)


def _forward(results: Sequence[Tensor], return_state: bool, *call: Any) -> None:
    out, state = results
    outputs = _library.pack([out, state if return_state else None])
    _library.call("heed_lightning_forward", out.device, outputs + _pack_call(call))


def _gradients(wanted: Any, d_out: Tensor, d_state: Tensor, return_state: bool, *call: Any) -> Any:
    return _backward_op(wanted, d_out, d_state if return_state else None, *call)


_forward_op = define(
    "lightning", f"(bool return_state, {_CALL}) -> (Tensor, Tensor)", _forward_outputs, _forward
)
_backward_op = define_backward("lightning", "Tensor d_out, Tensor? d_state", _CALL, _GRADIENTS, _pack_call)
register_autograd("lightning", "lightning_attention", _gradients, slice(1, 1 + _TENSORS), _GRADIENTS)
