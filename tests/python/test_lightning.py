"""heed.lightning_attention against the quadratic formula, and among PyTorch's own features."""

import itertools
import math

import pytest
import torch

import heed
from oracle import EPSILON, largest_error, leaves, naive_lightning, size


def with_gradients(function, inputs, **options):
    out = function(*inputs, **options)
    direction = torch.linspace(-1, 1, out.numel(), device=out.device).mul(64).round().view(out.shape)
    return out, *torch.autograd.grad(out, inputs, direction.to(out.dtype) / 64)


def assert_right(inputs, attention=heed.lightning_attention, **options):
    found = with_gradients(attention, inputs, **options)
    exact = with_gradients(naive_lightning, [x.detach().double().requires_grad_() for x in inputs], **options)
    dtype = inputs[0].dtype
    assert found[0].dtype == dtype
    tolerance = 1e-4 if dtype == torch.float32 else (2 if found[0].is_cpu else 4) * EPSILON[dtype]
    for i, (x, right) in enumerate(zip(found, exact, strict=True)):
        assert x.shape == right.shape, i
        assert largest_error(x, right) <= tolerance * size(right), i


def positive(device, length=70, dtype=torch.float32):
    """q, k and v as [B, L, H, D] with grouped heads, and slopes in Lightning-2's shape."""
    shapes = (2, length, 4, 8), (2, length, 2, 8), (2, length, 2, 12)
    heads = [(torch.rand(shape, device=device) + 0.1).to(dtype).transpose(1, 2) for shape in shapes]
    slopes = torch.tensor([0, 0.1, 1, 50], device=device).view(4, 1, 1)
    return [x.requires_grad_() for x in (*heads, slopes)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("normalize", [True, False])
def test_values_and_gradients(device, dtype, causal, normalize):
    inputs = positive(device, dtype=dtype)
    assert_right(inputs, causal=causal, normalize=normalize, scale=0.3)
    documents = (torch.rand(2, 70, device=device) < 0.1).cumsum(1)
    assert_right(inputs, causal=causal, normalize=normalize, documents=documents)


def test_cross_attention_on_a_grid(device):
    def on_grid(q, k, v, **options):
        out = heed.lightning_attention(q.unflatten(2, (2, 3)), k, v, **options)
        assert out.shape[2:4] == (2, 3)
        return out.flatten(2, 3)

    assert_right(leaves(device, (1, 2, 6, 4), (1, 2, 50, 4), (1, 2, 50, 3)), on_grid, causal=False)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("cut", [0, 33, 70])
def test_two_halves_equal_one_call(device, normalize, cut):
    def in_halves(q, k, v, slopes, **options):
        before, after = zip(*(x.tensor_split([cut], 2) for x in (q, k, v)), strict=True)
        first, state = heed.lightning_attention(*before, slopes, return_state=True, **options)
        assert state.shape == (2, 4, 8, 12 + normalize)
        return torch.cat([first, heed.lightning_attention(*after, slopes, initial_state=state, **options)], 2)

    assert_right(positive(device), in_halves, normalize=normalize)


def test_eight_stacked_calls_on_one_tensor(device):
    """On some inputs the stack amplifies rounding a thousandfold, for the formula in fp32 too."""

    def loss_of(attention):
        def loss(x):
            slopes = heed.alibi_slopes(3, device=device)
            for _ in range(8):
                x = torch.nn.functional.layer_norm(attention(x, x, x, slopes), x.shape[-1:])
            return torch.nn.functional.binary_cross_entropy_with_logits(
                x, torch.ones_like(x), reduction="sum"
            )

        return loss

    (x,) = leaves(device, (1, 3, 70, 64))
    found = with_gradients(loss_of(heed.lightning_attention), [x])
    exact = with_gradients(loss_of(naive_lightning), [x.detach().double().requires_grad_()])
    naive = with_gradients(loss_of(naive_lightning), [x])
    for value, rounded, right in zip(found, naive, exact, strict=True):
        assert largest_error(value, right) <= max(1e-4 * size(right), 2 * largest_error(rounded, right))


def assert_head_is_right(found, inputs, slope, d_out, rows=slice(None), **options):
    """One head's output and gradients are as close as the quadratic formula's in their dtype, twice over."""

    def by_formula(dtype):
        heads = [x.detach().to(dtype).requires_grad_() for x in inputs]
        out = naive_lightning(*heads, slope.to(torch.promote_types(dtype, torch.float32)), **options)
        return out, *torch.autograd.grad(out, heads, d_out.to(dtype))

    dtype = d_out.dtype
    for results in zip(found, by_formula(dtype), by_formula(torch.float64), strict=True):
        x, naive, right = (each[:, :, rows] for each in results)
        allowed = 1e-4 * size(right) if dtype == torch.float32 else 2 * largest_error(naive, right) + 1e-5
        assert largest_error(x, right) <= allowed < math.inf


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "shape", [(8, 10, 3000, 64), (4, 16, 8192, 128), (1, 16, 131072, 128), (32, 12, 1024, 64)]
)
def test_large_shapes_are_as_close_as_the_formula(gpu, shape, dtype):
    """Where the formula is too large, each head has its own stretch. No slope lets a token cross a margin."""
    stretch, margin = min(shape[2], 16384), 4096
    *inputs, d_out = (torch.randn(shape, device=gpu, dtype=dtype, requires_grad=True) for _ in range(4))
    slopes = heed.alibi_slopes(shape[1], device=gpu)
    out = heed.lightning_attention(*inputs, slopes)
    tensors = [out, *torch.autograd.grad(out, inputs, d_out), *inputs, d_out]
    for h in range(shape[1]):
        before = (shape[2] - stretch) * h // (shape[1] - 1)
        after = shape[2] - stretch - before
        head = [x[-1:, h : h + 1, before : before + stretch] for x in tensors]
        rows = slice(min(before, margin), stretch - min(after, margin))
        assert_head_is_right(head[:4], head[4:7], slopes[h], head[7], rows)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("memory", "arch"), [(101376, 86), (65536, 75)])
def test_eight_stacked_calls_on_a_small_gpu(device, monkeypatch, memory, arch, dtype):
    """The stack amplifies any rounding, so each call is compared on what reached it from both sides."""
    monkeypatch.setenv("HEED_MAX_SHARED_MEMORY", str(memory))
    monkeypatch.setenv("HEED_MAX_ARCH", str(arch))
    shape = (8, 10, 3000, 64) if device == "cuda" else (1, 2, 100, 64)
    x = first = torch.randn(shape, device=device, dtype=dtype, requires_grad=True)
    slopes = heed.alibi_slopes(shape[1], device=device)
    calls = []
    for _ in range(8):
        inputs = [x.view(shape) for _ in range(3)]
        out = heed.lightning_attention(*inputs, slopes, scale=0.125)
        calls.append([out, *inputs])
        for each in calls[-1]:
            each.retain_grad()
        x = torch.nn.functional.layer_norm(out.float(), shape[-1:]).to(dtype)
    targets = (torch.rand(shape, device=device) < 0.5).float()
    loss = torch.nn.functional.binary_cross_entropy_with_logits(x.float(), targets)
    (loss * x.numel() / 16).backward()

    assert first.grad.isfinite().all()
    for (out, *inputs), h in itertools.product(calls, range(shape[1])):
        head = [x[-1:, h : h + 1] for x in (out, *(x.grad for x in inputs), *inputs, out.grad)]
        assert head[1].any()
        assert_head_is_right(head[:4], head[4:7], slopes[h], head[7], scale=0.125)


def test_autocast_casts_the_heads_and_keeps_the_state(device):
    with torch.autocast(device, torch.bfloat16):
        out, state = heed.lightning_attention(*positive(device), return_state=True)
    assert (out.dtype, state.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.skipif(torch.__version__ < "2.4", reason="PyTorch is older than 2.4")
def test_it_compiles_whole(device):
    compiled = torch.compile(heed.lightning_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_right(positive(device), compiled, normalize=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"slopes": [0.5] * 4}, "slopes must be a tensor"),
        ({"slopes": torch.ones(3)}, r"slopes must be \[4\]"),
        ({"slopes": -torch.ones(4)}, "slopes must be at least 0, got -1"),
        ({"causal": False, "return_state": True}, "return_state needs causal"),
        ({"causal": False, "initial_state": torch.zeros(2, 4, 8, 12)}, "initial_state needs causal"),
        ({"normalize": True, "initial_state": torch.zeros(2, 4, 8, 12)}, r"initial_state .* \[2, 4, 8, 13\]"),
        ({"initial_state": torch.zeros(2, 4, 8, 12).half()}, "initial_state must be torch.float32"),
        ({"documents": torch.zeros(2, 5).long()}, r"documents .* \[2, 70\]"),
        ({"q": torch.ones(2, 4, 5, 8)}, "causal needs as many queries as keys, got 5 and 70"),
        ({"q": torch.ones(2, 4, 5, 8), "causal": False, "slopes": torch.ones(4)}, "slopes needs as many"),
        ({"v": torch.ones(2, 2, 70, 257)}, "1 to 256, got 257"),
        ({"scale": None}, "scale must be a number"),
        ({"scale": float("nan")}, "scale must be finite"),
    ],
)
def test_refusals(options, words):
    with pytest.raises(ValueError, match=words):
        heed.lightning_attention(**{**dict(zip("qkv", positive("cpu"), strict=False)), **options})
