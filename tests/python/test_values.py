"""Outputs and gradients against the formula."""

import math
import random

import pytest
import torch

import heed
from oracle import assert_close, leaves, naive

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
OPTIONS = [
    "bias",
    "relative_bias",
    "alibi_slopes",
    "mask",
    "key_lengths",
    "documents",
    "causal",
    "window",
    "scale",
    "softcap",
    "sinks",
]


def arguments(device, dtype=torch.float32, options=(), sizes=(2, 4, 2, 65, 65, 32, 32), seed=0):
    batch, heads, key_heads, queries, keys, dim, value_dim = sizes
    pick = random.Random(seed)
    shapes = (batch, heads, queries, dim), (batch, key_heads, keys, dim), (batch, key_heads, keys, value_dim)

    def broadcasting():
        return [pick.choice([size, size, 1]) for size in (batch, heads, queries, keys)][pick.randrange(3) :]

    every = {
        "bias": leaves(device, broadcasting(), dtype=pick.choice([dtype, torch.float32]))[0],
        "relative_bias": leaves(
            device, (heads, pick.choice([3, 17, 301])), dtype=pick.choice([dtype, torch.float32])
        )[0],
        "alibi_slopes": heed.alibi_slopes(heads, device=device),
        "mask": torch.rand(broadcasting(), device=device) < 0.8,
        "key_lengths": torch.randint(
            keys + 1, (batch,), device=device, dtype=pick.choice([torch.int32, torch.int64])
        ),
        "documents": (torch.rand(batch, keys, device=device) < 0.05).cumsum(1),
        "causal": True,
        "window": (pick.choice([0, 5, 70]), pick.choice([0, 9, None])),
        "scale": 0.07,
        "softcap": pick.choice([1, 2.5, 50.0]),
        "sinks": leaves(device, (heads,), dtype=pick.choice([dtype, torch.float32]))[0],
    }
    return dict(zip("qkv", leaves(device, *shapes, dtype=dtype), strict=True)) | {
        name: every[name] for name in options
    }


@each_dtype
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option(device, dtype, option):
    assert_close(arguments(device, dtype, [option]))


@pytest.mark.parametrize("seed", range(36))
def test_random_calls(device, seed):
    pick = random.Random(seed)
    options = [name for name in OPTIONS if pick.random() < 0.3]
    queries, keys = (pick.choice([1, 2, 63, 65, 127, 129, 257]) for _ in range(2))
    dims = [pick.choice([1, 8, 24, 64, 100, 256]) for _ in range(2)]
    heads = pick.choice([(1, 1), (3, 3), (6, 2), (4, 1)])
    sizes = pick.choice([1, 3]), *heads, keys if "documents" in options else queries, keys, *dims
    dtype = [torch.float32, torch.bfloat16, torch.float16][seed % 3]
    assert_close(
        arguments(device, dtype, options, sizes, seed), results=pick.choice([("out",), ("out", "lse")])
    )


@pytest.mark.parametrize("options", [["causal"], ["causal", "alibi_slopes"]], ids="+".join)
def test_a_large_call_needs_no_slack(device, options):
    assert_close(arguments(device, torch.bfloat16, options, (1, 4, 4, 512, 512, 64, 64)), slack=0)


@each_dtype
def test_a_planted_fault_fails(device, dtype):
    def one_key_short(q, k, v):
        return heed.attention(q, k[:, :, :-1], v[:, :, :-1])

    with pytest.raises(AssertionError, match="out"):
        assert_close(arguments(device, dtype), one_key_short)


@each_dtype
@pytest.mark.parametrize("layout", ["packed", "odd start", "broadcast", "strided rows", "same tensor"])
def test_layouts(device, dtype, layout):
    def attention(q, k, v):
        if layout == "packed":
            q, k, v = torch.stack([x.transpose(1, 2) for x in (q, k, v)], 2).permute(2, 0, 3, 1, 4)
        elif layout == "odd start":
            q, k, v = (torch.nn.functional.pad(x, (1, 0))[..., 1:] for x in (q, k, v))
        elif layout == "strided rows":
            q, k, v = (x.mT.contiguous().mT for x in (q, k, v))
        return heed.attention(q, k, v)

    call = arguments(device, dtype, sizes=(2, 4, 4, 33, 33, 16, 16))
    if layout == "broadcast":
        call["k"] = call["k"].detach()[:1].expand(2, -1, -1, -1).requires_grad_()
    if layout == "same tensor":
        (x,) = leaves(device, (2, 4, 33, 16), dtype=dtype)
        call = {name: x.view_as(x) for name in "qkv"}
    assert_close(call, attention)


def test_one_tensor_as_q_k_and_v_with_the_gradient_of_a_sum(device):
    (x,) = leaves(device, (2, 2, 17, 8))
    found, right = (torch.autograd.grad(out.sum(), x) for out in (heed.attention(x, x, x), naive(x, x, x)[0]))
    torch.testing.assert_close(found, right, atol=1e-4, rtol=0)


def test_a_row_that_sees_no_key(device):
    call = arguments(device, options=["causal"], sizes=(1, 2, 2, 5, 2, 8, 8))
    call["bias"] = torch.zeros(5, 2, device=device)
    call["bias"][4] = -math.inf
    out, lse = heed.attention(**call, return_lse=True)
    (dq,) = torch.autograd.grad(out.sum(), call["q"])
    blind = [0, 1, 2, 4]
    assert not out[:, :, blind].any()
    assert not dq[:, :, blind].any()
    assert (lse[:, :, blind] == -math.inf).all()
    assert_close(call, results=("out", "lse"))


@each_dtype
def test_a_row_that_sees_only_its_sink(device, dtype):
    call = arguments(device, dtype, ["causal", "softcap"], (1, 2, 2, 5, 2, 8, 8))
    call["sinks"] = torch.tensor([1.5, -math.inf], device=device, requires_grad=True)
    out, lse = heed.attention(**call, return_lse=True)
    assert not out[:, :, :3].any()
    assert lse[0, :, 0].tolist() == [1.5, -math.inf]
    assert_close(call, results=("out", "lse", "weights"))


def test_the_gradient_of_lse_alone(device):
    call = arguments(device)
    lses = heed.attention(**call, return_lse=True)[1], naive(**call)[1]
    torch.testing.assert_close(
        *(torch.autograd.grad(lse.sum(), call["k"]) for lse in lses), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "relative_bias"])
def test_one_gradient_alone(device, name):
    call = arguments(device, options=["bias", "relative_bias"])
    assert_close({key: x if key == name else x.detach() for key, x in call.items()})


@pytest.mark.parametrize("name", ["q", "sinks"])
def test_one_gradient_alone_with_sinks(device, name):
    call = arguments(device, options=["sinks"])
    assert_close({key: x if key == name else x.detach() for key, x in call.items()})


@each_dtype
@pytest.mark.parametrize("keys", [1, 256, 600])
def test_weights(device, dtype, keys):
    call = arguments(device, dtype, ["causal", "relative_bias"], (2, 4, 2, 9, keys, 16, 8))
    assert_close(call, results=("out", "lse", "weights"))


def test_a_grid_counts_as_one_axis(device):
    q, k, v = leaves(device, (2, 2, 3, 5, 8), (2, 2, 2, 3, 4, 8), (2, 2, 2, 3, 4, 6))
    out, lse, weights = heed.attention(q, k, v, causal=True, return_lse=True, return_weights=True)
    assert (out.shape, lse.shape, weights.shape) == ((2, 2, 3, 5, 6), (2, 2, 3, 5), (2, 2, 15, 24))
    right = naive(*(x.flatten(2, -2) for x in (q, k, v)), causal=True)
    torch.testing.assert_close((out.flatten(2, 3), lse.flatten(2), weights), right, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "sizes", [(0, 2, 2, 3, 3, 8, 8), (1, 2, 2, 0, 3, 8, 8), (1, 2, 2, 3, 0, 8, 8)], ids=str
)
@pytest.mark.parametrize("options", [[], ["sinks"]], ids=str)
def test_empty_tensors(device, sizes, options):
    call = arguments(device, options=options, sizes=sizes)
    out, weights = heed.attention(**call, dropout=0.1, return_weights=True)
    assert (out.shape, weights.shape) == (call["q"].shape, (*out.shape[:3], sizes[4]))
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), list(call.values()))))


def test_dropout_drops_its_share_and_backward_uses_the_same_mask(device):
    call = arguments(device, options=["bias"], sizes=(2, 4, 2, 40, 300, 16, 16))
    kept = heed.attention(**call, dropout=0.2, seed=7, return_weights=True)[1] != 0
    assert kept.float().mean().item() == pytest.approx(0.8, abs=0.01)
    assert not torch.equal(kept[0], kept[1])
    assert not torch.equal(kept[:, 0], kept[:, 1])
    assert_close(call, factors=kept / 0.8, dropout=0.2, seed=7)


@each_dtype
def test_dropout_follows_the_seed_or_the_generator(device, dtype):
    call = arguments(device, dtype)

    def dropped(seed):
        return heed.attention(**call, dropout=0.5, seed=seed)

    with torch.no_grad():
        without_gradients = dropped(2**64 - 1)
    assert torch.equal(dropped(2**64 - 1), without_gradients)
    assert not torch.equal(dropped(1), dropped(2))
    torch.manual_seed(3)
    first, second = dropped(None), dropped(None)
    torch.manual_seed(3)
    assert torch.equal(dropped(None), first)
    assert not torch.equal(first, second)


@each_dtype
def test_deterministic_calls_agree_bit_for_bit(device, dtype):
    call = arguments(device, dtype, ["relative_bias", "sinks"], (4, 4, 2, 200, 200, 32, 32))
    (call["bias"],) = leaves(device, (200, 200))

    def gradients():
        return torch.autograd.grad(
            heed.attention(**call, deterministic=True).square().sum(), list(call.values())
        )

    torch.testing.assert_close(gradients(), gradients(), atol=0, rtol=0)


def test_alibi_slopes():
    assert heed.alibi_slopes(6).tolist() == [1 / 4, 1 / 16, 1 / 64, 1 / 256, 1 / 2, 1 / 8]
    assert heed.alibi_slopes(8).tolist() == [2**-i for i in range(1, 9)]
    assert heed.alibi_slopes(1).tolist() == [1 / 256]
