"""The kernels as operators in torch.ops.heed, which torch.compile keeps whole.

They are registered by dispatch key. That works from PyTorch 2.0 on, and costs less for each call than
torch.library.custom_op.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from heed import _library

# The fields of heed_attention_call, in its order. The first five have gradients.
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? relative_bias, Tensor? alibi_slopes, Tensor? mask, "
    "Tensor? key_lengths, Tensor? documents, Tensor? dropout_state, bool causal, SymInt window_left, "
    "SymInt window_right, float? scale, float dropout, bool deterministic, bool training"
)
# Those of heed_attention_v2_call, with sinks among the tensors that have gradients.
_V2_CALL = _CALL.replace("relative_bias,", "relative_bias, Tensor? sinks,") + ", float softcap"
_TENSORS = 10
_OPTIONS = struct.Struct("qqqddqq")

_registry = torch.library.Library("heed", "DEF")


def define(
    name: str, signature: str, outputs: Callable[..., Any], run: Callable[..., None]
) -> Callable[..., Any]:
    """Makes an operator whose `run` fills what `outputs` makes of the same arguments."""

    def filled(*arguments: Any) -> Any:
        results = outputs(*arguments)
        run(results, *arguments)
        return results

    _registry.define(name + signature)
    _registry.impl(name, filled, "CPU")
    _registry.impl(name, filled, "CUDA")
    _registry.impl(name, outputs, "Meta")
    operator: Callable[..., Any] = getattr(torch.ops.heed, name).default
    return operator


def empty_rows(like: Tensor, size: int) -> Tensor:
    """A [B, H, *grid, size] with heads and tokens in the order of `like`'s, so transposing back is free."""
    shape = (*like.shape[:-1], size)
    if like.stride(1) >= like.stride(2):
        return like.new_empty(shape)
    steps = [shape[1] * size]
    for length in reversed(shape[2:-1]):
        steps.insert(0, steps[0] * length)
    return like.new_empty_strided(shape, (steps[0], size, *steps[1:], 1))


def spread(gradients: list[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    remaining = iter(gradients)
    return [next(remaining) if is_wanted else None for is_wanted in wanted]


def below_autograd(operator: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    guard = torch._C._AutoDispatchBelowAutograd()
    if hasattr(guard, "__enter__"):
        with guard:
            return operator(*arguments)
    try:  # in PyTorch 2.0 it acts for as long as it lives, and a traceback would keep it alive
        return operator(*arguments)
    finally:
        del guard


def define_backward(
    name: str, arrived: str, fields: str, differentiable: int, pack_call: Callable[[Sequence[Any]], bytes]
) -> Callable[..., Any]:
    """Makes the operator for a C backward, whose struct holds the gradients, `arrived` and then the call."""
    count, c_name = arrived.count("Tensor"), f"heed_{name}_backward"

    def outputs(wanted: list[bool], *rest: Any) -> list[Tensor]:
        inputs = rest[count : count + differentiable]  # q, k and v come first
        return [
            empty_rows(x, x.shape[-1]) if i < 3 else x.new_empty(x.shape)
            for i, x in enumerate(inputs)
            if wanted[i]
        ]

    def run(gradients: list[Tensor], wanted: list[bool], *rest: Any) -> None:
        packed = _library.pack([*spread(gradients, wanted), *rest[:count]])
        _library.call(c_name, rest[0].device, packed + pack_call(rest[count:]))

    return define(f"{name}_backward", f"(bool[] wanted, {arrived}, {fields}) -> Tensor[]", outputs, run)


def register_autograd(
    name: str,
    public_name: str,
    backward: Callable[..., list[Tensor]],
    tensors: slice,
    differentiable: int,
    keeps_results: bool = False,
) -> None:
    """Gives an operator its gradients: backward(wanted, *the results' gradients, *kept results, *call).

    `tensors` is where the call has its tensors, and those with gradients come first. If the results are kept,
    the gradient of one that nothing used is None.
    """
    operator, first, end = getattr(torch.ops.heed, name).default, tensors.start, tensors.stop

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *call: Any) -> Any:
            results = below_autograd(operator, call)
            ctx.save_for_backward(*(results if keeps_results else ()), *call[tensors])
            ctx.before, ctx.after = call[:first], call[end:]
            ctx.set_materialize_grads(not keeps_results)
            return results

        @staticmethod
        def backward(ctx: Any, *arrived: Tensor | None) -> tuple[Tensor | None, ...]:
            if torch.is_grad_enabled():
                problem = "has no second derivative, so create_graph=True cannot pass through it"
                raise RuntimeError(f"heed.{public_name} {problem}")
            wanted = ctx.needs_input_grad[first : first + differentiable]
            gradients = backward(wanted, *arrived, *ctx.before, *ctx.saved_tensors, *ctx.after)
            others = ctx.needs_input_grad[first + differentiable :]
            return *(None for _ in ctx.before), *spread(gradients, wanted), *(None for _ in others)

    _registry.impl(name, Function.apply, "Autograd")


def define_softmax(
    name: str, public_name: str, fields: str, differentiable: int, pack_call: Callable[[Sequence[Any]], bytes]
) -> Callable[..., Any]:
    """Makes an operator for out and lse. `fields` start with the tensors, and those with gradients first."""
    c_name, arrived = f"heed_{name}_forward", "Tensor d_out, Tensor? d_lse, Tensor out, Tensor lse"

    def out_and_lse(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return empty_rows(q, v.shape[-1]), q.new_empty(q.shape[:-1], dtype=torch.float32)

    def run(results: Sequence[Tensor], *call: Any) -> None:
        _library.call(c_name, call[0].device, _library.pack(results) + pack_call(call))

    def gradients(wanted: Any, d_out: Tensor | None, d_lse: Tensor | None, out: Tensor, *rest: Any) -> Any:
        # d_lse stays None, as even zeros there rule out the fastest kernels.
        return backward(wanted, torch.zeros_like(out) if d_out is None else d_out, d_lse, out, *rest)

    forward = define(name, f"({fields}) -> (Tensor, Tensor)", out_and_lse, run)
    backward = define_backward(name, arrived, fields, differentiable, pack_call)
    tensors = slice(0, fields.count("Tensor"))
    register_autograd(name, public_name, gradients, tensors, differentiable, keeps_results=True)
    return forward


def settled(q: Tensor, scale: float | None, dropout: float, deterministic: bool) -> tuple[float, float, bool]:
    """The three as the C API takes them."""
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    return scale, dropout, deterministic or torch.are_deterministic_algorithms_enabled()


def _pack_call(call: Sequence[Any]) -> bytes:
    causal, left, right, *numbers, training = call[_TENSORS:]
    options = _OPTIONS.pack(causal, left, right, *settled(call[0], *numbers), training)
    return _library.pack(call[:_TENSORS]) + options


def _pack_v2_call(call: Sequence[Any]) -> bytes:
    base = _pack_call((*call[:5], *call[6:-1]))
    return base + _library.pack(call[5:6]) + struct.pack("d", call[-1])


attention = define_softmax("attention", "attention", _CALL, 5, _pack_call)
attention_v2 = define_softmax("attention_v2", "attention", _V2_CALL, 6, _pack_v2_call)
