"""heed.delta_attention and log_decay against their recurrences."""

import math

import pytest
import torch
import torch.nn.functional as F

import heed
from oracle import EPSILON, gated_recurrence, largest_error, size


def chunked(q, k, v, beta, log_decay):
    """The delta rule 64 tokens at a time, with every matmul's operands in the inputs' dtype."""

    def product(a, b):
        return a.to(q.dtype).float() @ b.to(q.dtype).float()

    state, rows = q.new_zeros(*q.shape[:2], q.shape[3], v.shape[3], dtype=torch.float32), []
    for qs, ks, vs, share, logs in zip(*(x.split(64, 2) for x in (q, k, v, beta, log_decay)), strict=True):
        faded, share = logs.cumsum(2)[..., None], share[..., None]
        decay = (faded - faded.mT).tril().exp().tril()
        eye = torch.eye(decay.shape[-1], device=q.device).expand_as(decay)
        inverse = torch.linalg.solve_triangular(
            share * product(ks, ks.mT) * decay, eye, upper=False, unitriangular=True
        )
        written = product(inverse, share * (vs - faded.exp() * product(ks, state)))
        rows.append(faded.exp() * product(qs, state) + product(product(qs, ks.mT) * decay, written))
        last = faded[:, :, -1:]
        state = last.exp() * state + product(ks.mT, (last - faded).exp() * written)
    return torch.cat(rows, 2).to(q.dtype)


def with_gradients(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    results = function(*leaves)
    results = results if isinstance(results, tuple) else (results,)
    directions = [(torch.arange(x.numel()).view(x.shape) * 37 % 16 / 8 - 1).to(x) for x in results]
    return *results, *torch.autograd.grad(results, leaves, directions)


def assert_right(function, oracle, inputs):
    found, exact = with_gradients(function, inputs), with_gradients(oracle, [x.double() for x in inputs])
    dtype = inputs[0].dtype
    tolerance = 1e-4 if dtype == torch.float32 else 4 * EPSILON[dtype]
    for i, (x, right) in enumerate(zip(found, exact, strict=True)):
        assert x.shape == right.shape, i
        assert largest_error(x, right) <= tolerance * size(right), i


def delta_inputs(device, dtype=torch.float32, length=70):
    """As [B, L, H, D] in memory, with two value heads for each key head."""
    q, k, v = (torch.randn(2, length, *shape, device=device) for shape in [(2, 8), (2, 8), (4, 12)])
    beta, steps = torch.rand(2, 2, length, 4, device=device)
    return [
        x.transpose(1, 2) for x in (q.to(dtype), F.normalize(k, dim=-1).to(dtype), v.to(dtype), beta, -steps)
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_delta_rule(device, dtype):
    options = {"scale": 0.3, "documents": (torch.rand(2, 70, device=device) < 0.05).cumsum(1)}
    assert_right(
        lambda *x: heed.delta_attention(*x[:5], initial_state=x[5], return_state=True, **options),
        lambda *x: gated_recurrence(*x[:5], initial_state=x[5], **options),
        [*delta_inputs(device, dtype), torch.randn(2, 4, 8, 12, device=device)],
    )
    assert_right(
        heed.delta_attention, lambda *x: gated_recurrence(*x, 0 * x[3])[0], delta_inputs(device, dtype)[:4]
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("normalize", [False, True])
def test_log_decay_adds_to_the_slopes(device, dtype, normalize):
    def oracle(q, k, v, slopes, log_decay):
        values = F.pad(v, (0, 1), value=1) if normalize else v
        out, state = gated_recurrence(q, k, values, None, log_decay - slopes[:, None], scale=0.3)
        return (out[..., :-1] / (out[..., -1:] + 1e-6) if normalize else out), state

    def attention(q, k, v, slopes, log_decay):
        options = {"scale": 0.3, "normalize": normalize, "return_state": True}
        return heed.lightning_attention(q, k, v, slopes, log_decay=log_decay, **options)

    heads = [(torch.rand(2, count, 70, 8, device=device) + 0.1).to(dtype) for count in (4, 2, 2)]
    log_decay = -torch.rand(2, 4, 70, device=device)
    log_decay[:, :, 40] = -math.inf
    assert_right(attention, oracle, [*heads, torch.tensor([0, 0.1, 1, 50], device=device), log_decay])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_one_repeated_key_in_16_bits(device, dtype):
    q, v = torch.randn(2, 1, 1, 4096, 16, device=device).to(dtype)
    k = F.normalize(torch.randn(16, device=device), dim=0).mul(0.99).to(dtype).expand_as(q)
    inputs = [q, k, v, torch.rand(1, 1, 4096, device=device), torch.zeros(1, 1, 4096, device=device)]
    exact = with_gradients(lambda *x: gated_recurrence(*x)[0], [x.cpu().double() for x in inputs])
    found, plain = (with_gradients(function, inputs) for function in (heed.delta_attention, chunked))
    for i, (x, rounded, right) in enumerate(zip(found, plain, exact, strict=True)):
        allowed = max(4 * EPSILON[dtype] * size(right), 2 * largest_error(rounded.cpu(), right))
        assert largest_error(x.cpu(), right) <= allowed, i


def test_the_delta_rule_is_that_of_transformers(device):
    qwen = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")

    def theirs(q, k, v, beta, log_decay):
        q, k = (x.repeat_interleave(2, 1) for x in (q, k))
        tensors = [x.transpose(1, 2) for x in (q, k, v, log_decay, beta)]
        out, state = qwen.torch_chunk_gated_delta_rule(*tensors, output_final_state=True)
        return out.transpose(1, 2), state

    assert_right(
        lambda *x: heed.delta_attention(*x, scale=8**-0.5, return_state=True), theirs, delta_inputs(device)
    )


def test_a_grid_counts_as_one_axis(device):
    inputs = delta_inputs(device)
    on_grid = heed.delta_attention(*(x.unflatten(2, (7, 10)) for x in inputs))
    assert torch.equal(on_grid, heed.delta_attention(*inputs).unflatten(2, (7, 10)))


@pytest.mark.skipif(torch.__version__ < "2.4", reason="torch.compile needs PyTorch 2.4")
def test_both_compile_whole(device):
    def both(q, k, v, beta, log_decay):
        out = heed.delta_attention(q, k, v, beta, log_decay)
        return heed.lightning_attention(out, out, v, log_decay=log_decay)

    inputs = delta_inputs(device)
    compiled = torch.compile(both, backend="aot_eager", fullgraph=True, dynamic=True)
    for x, right in zip(with_gradients(compiled, inputs), with_gradients(both, inputs), strict=True):
        assert torch.equal(x, right)


def test_refusals_name_the_argument():
    q, k, v, beta, log_decay = delta_inputs("cpu")
    with pytest.raises(ValueError, match="beta must be a tensor"):
        heed.delta_attention(q, k, v, None)
    with pytest.raises(ValueError, match=r"beta must be \[2, 4, 70\]"):
        heed.delta_attention(q, k, v, beta.mT)
    with pytest.raises(ValueError, match="log_decay must be from -inf to 0"):
        heed.delta_attention(q, k, v, beta, log_decay.exp())
    with pytest.raises(ValueError, match="log_decay needs causal"):
        heed.lightning_attention(v, v, v, causal=False, log_decay=log_decay)
