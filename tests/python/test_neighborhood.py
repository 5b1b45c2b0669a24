"""Neighborhood attention and its unfused pair against dense attention under a mask."""

import functools
import math

import pytest
import torch

import heed
from oracle import EPSILON, largest_error, leaves, naive_neighborhood, size


def with_gradients(function, inputs):
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    waves = [
        torch.arange(x.numel(), device=x.device).remainder(17).sub(8).div(8).view(x.shape) for x in results
    ]
    directions = [wave.to(x.dtype) for wave, x in zip(waves, results, strict=True)]
    return *(x.detach() for x in results), *torch.autograd.grad(results, inputs, directions)


def assert_same(function, definition, inputs, dtype=torch.float64):
    """The results and all gradients agree with those of the definition, which is computed in `dtype`."""
    found = with_gradients(function, inputs)
    exact = with_gradients(definition, [x.detach().to(dtype).requires_grad_() for x in inputs])
    allowed = [1e-4 * size(right) for right in exact]
    if inputs[0].dtype != torch.float32:
        errors = map(largest_error, with_gradients(definition, inputs), exact)
        chance = 4 * EPSILON[inputs[0].dtype]
        allowed = [
            2 * error + 1e-5 + chance * size(right) for error, right in zip(errors, exact, strict=True)
        ]
    assert found[0].dtype == inputs[0].dtype
    for i, (x, right) in enumerate(zip(found, exact, strict=True)):
        assert x.shape == right.shape, i
        assert largest_error(x, right) <= allowed[i] < math.inf, i


def with_everything(attention, window, **options):
    def call(q, k, v, table, keys, values):
        terms = {"relative_bias": table, "extra_keys": keys, "extra_values": values}
        return attention(*(x.movedim(-2, 1) for x in (q, k, v)), window, **terms, **options, return_lse=True)

    return call


def everything(device, grid, window, dtype=torch.float32):
    """Tokens as [B, *grid, H, D] with grouped heads, a table, and three extra keys."""
    tokens = (2, *grid, 4, 8), (2, *grid, 2, 8), (2, *grid, 2, 12)
    table = (4, *(2 * keys - 1 for keys in window))
    return leaves(device, *tokens, table, (2, 2, 3, 8), (2, 2, 3, 12), dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("grid", "window", "options"),
    [
        ((23,), (4,), {"dilation": 3, "stride": 3}),
        ((7, 10), (3, 4), {"dilation": (2, 1), "scale": 0.2}),
        ((7, 10), (3, 4), {"softcap": 1.5}),
        ((3, 5, 6), (4, 3, 3), {"causal": (True, False, False), "stride": [1, 2, 3]}),
    ],
)
def test_values_and_gradients(device, dtype, grid, window, options):
    fused, dense = (
        with_everything(f, window, **options) for f in (heed.neighborhood_attention, naive_neighborhood)
    )
    assert_same(fused, dense, everything(device, grid, window, dtype))


def through_one_softmax(q, k, v, keys, values, window, **options):
    q = q * q.shape[-1] ** -0.5
    near, far = heed.neighborhood_qk(q, k, window, **options), torch.einsum("bh...d,bhed->bh...e", q, keys)
    near, far = torch.cat([near, far], -1).softmax(-1).split([near.shape[-1], far.shape[-1]], -1)
    assert not near.is_contiguous()
    options.pop("relative_bias", None)
    return heed.neighborhood_av(near, v, window, **options) + torch.einsum("bh...e,bhed->bh...d", far, values)


def fused_with_context(q, k, v, keys, values, window, **options):
    return heed.neighborhood_attention(q, k, v, window, extra_keys=keys, extra_values=values, **options)


def frame_by_frame(q, k, v, keys, values, window):
    """A 3D window over all frames, as a 2D call for each frame of keys. Frames of queries are heads."""
    frames = q.shape[2]
    calls = [heed.attention(q, keys, values, return_lse=True)]
    for t in range(frames):
        results = heed.neighborhood_attention(
            q.flatten(1, 2), k[:, :, t], v[:, :, t], window, return_lse=True
        )
        calls.append([x.unflatten(1, (-1, frames)) for x in results])
    outs, lses = map(torch.stack, zip(*calls, strict=True))
    return (lses.softmax(0)[..., None] * outs).sum(0)


def assert_all_ways_agree(device, grid, heads, dim):
    inputs = leaves(device, *[(1, heads, *grid, dim)] * 3, *[(1, heads, 6, dim)] * 2)
    fused = functools.partial(fused_with_context, window=5)
    for other in (through_one_softmax, frame_by_frame)[: len(grid) - 1]:
        assert_same(functools.partial(other, window=5), fused, inputs, torch.float32)


@pytest.mark.parametrize("grid", [(9, 12), (5, 9, 12)])
def test_context_through_one_softmax_and_frame_by_frame(device, grid):
    assert_all_ways_agree(device, grid, heads=2, dim=8)


def test_the_same_at_full_size(gpu):
    assert_all_ways_agree(gpu, (5, 256, 256), heads=8, dim=32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("shape", "window", "corner"),
    [
        ((4, 16, 16384, 64), (511,), (4096,)),
        ((8, 8, 128, 128, 64), (13, 13), (64, 64)),
        ((64, 4, 56, 56, 32), (7, 7), (56, 56)),
        ((1, 8, 5, 256, 256, 32), (5, 5, 5), (5, 28, 28)),
        ((1, 8, 16, 256, 256, 32), (3, 5, 5), (16, 16, 16)),
        ((1, 8, 1024, 1024, 32), (9, 9), (64, 64)),
        ((1, 8, 16, 64, 64, 64), (7, 15, 15), (13, 25, 25)),
    ],
)
def test_large_shapes_are_as_close_as_the_formula(gpu, shape, window, corner, dtype):
    """The formula takes the last head's last corner, and holds from a window inside the cut on."""
    *inputs, d_out = (torch.randn(shape, device=gpu, dtype=dtype, requires_grad=True) for _ in range(4))
    out = heed.neighborhood_attention(*inputs, window)
    last = tuple(slice(-length, None) for length in (1, 1, *corner))
    cuts = zip(window, corner, shape[2:-1], strict=True)
    inside = (0, 0, *(slice(keys if part < whole else 0, None) for keys, part, whole in cuts))

    def by_formula(dtype):
        parts = [x[last].detach().to(dtype).requires_grad_() for x in inputs]
        out = naive_neighborhood(*parts, window)
        return [x[inside] for x in (out, *torch.autograd.grad(out, parts, d_out[last].to(dtype)))]

    found = out, *torch.autograd.grad(out, inputs, d_out)
    for x, naive, right in zip(found, by_formula(dtype), by_formula(torch.float64), strict=True):
        assert largest_error(x[last][inside], right) <= 2 * largest_error(naive, right) + 1e-5 < math.inf


def test_the_pair_takes_every_option(device):
    options = {"window": (3, 2), "dilation": (1, 2), "stride": (1, 2), "causal": (True, False)}
    inputs = leaves(device, *[(2, 2, 4, 7, 8)] * 3, *[(2, 2, 3, 8)] * 2, (2, 5, 3))
    assert_same(
        lambda *x: through_one_softmax(*x[:5], relative_bias=x[5], **options),
        lambda *x: naive_neighborhood(
            *x[:3], extra_keys=x[3], extra_values=x[4], relative_bias=x[5], **options
        ),
        inputs,
    )
    scores = heed.neighborhood_qk(*inputs[:2], **options)
    assert scores[0, 0, :, 0].isinf().sum(-1).tolist() == [4, 2, 0, 0]


def test_dropout_follows_the_seed_on_every_device(device):
    q, k, v = leaves(device, *[(1, 2, 6, 6, 8)] * 3)
    attend = functools.partial(heed.neighborhood_attention, window=3, dropout=0.5)
    out = attend(q, k, v, seed=1)
    torch.testing.assert_close(out.cpu(), attend(q.cpu(), k.cpu(), v.cpu(), seed=1))
    assert not torch.equal(out, attend(q, k, v, seed=2))
    assert not torch.equal(attend(q, k, v), attend(q, k, v))


def test_memory_does_not_grow_with_the_window(gpu):
    inputs = leaves(gpu, *[(2, 4, 64, 64, 32)] * 3, dtype=torch.bfloat16)
    d_out = torch.ones_like(inputs[0])
    peaks, kept = [], []  # Autograd's own thread may free a result late, so none is freed.
    for window in (5, 63):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = heed.neighborhood_attention(*inputs, window=window)
        kept.append((out, torch.autograd.grad(out, inputs, d_out, retain_graph=True)))
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] <= peaks[0] + 2**20  # PyTorch may hand out a block that much too large


def test_autocast_and_layout(device):
    q, k, v = (x.movedim(-2, 1) for x in everything(device, (4, 5), (3, 3))[:3])
    with torch.autocast(device, torch.bfloat16):
        out = heed.neighborhood_attention(q, k, v, 3)
        unfused = heed.neighborhood_av(heed.neighborhood_qk(q, k, 3).float().softmax(-1), v, 3)
    assert out.dtype == unfused.dtype == torch.bfloat16
    assert out.movedim(1, -2).is_contiguous()


@pytest.mark.skipif(torch.__version__ < "2.4", reason="PyTorch is older than 2.4")
def test_the_operators_are_sound_and_compile_whole(device):
    q, k, v, table, weights = leaves(device, *[(2, 2, 4, 5, 8)] * 3, (2, 5, 5), (2, 2, 4, 5, 9))
    shape = [3, 3], [1, 1], [1, 1], [False, False]
    torch.library.opcheck(torch.ops.heed.neighborhood, (q, k, v, table, None, *shape, None, 0.0, True))
    torch.library.opcheck(torch.ops.heed.neighborhood_qk, (q, k, table, *shape))
    torch.library.opcheck(torch.ops.heed.neighborhood_av, (weights, v, *shape))

    def both(q, k, v):
        scores = heed.neighborhood_qk(q, k, 3)
        return heed.neighborhood_av(scores, v, 3), heed.neighborhood_attention(q, k, v, (3, 2), causal=True)

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same(compiled, both, [q, k, v], torch.float32)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"window": 3}, "window 3 with dilation 1 on an axis of length 2"),
        ({"window": (1, 7), "dilation": (1, 3)}, "window 7 with dilation 3 on an axis of length 20"),
        ({"window": (1, 1, 1)}, r"window must be one value, or one for each axis of the grid \[2, 20\]"),
        ({"window": 2.0}, "window must be a whole number"),
        ({"dilation": 0}, "dilation must be a whole number from 1"),
        ({"stride": 3}, "stride must be from 1 to the window, 2, got 3"),
        ({"causal": "yes"}, "causal must be True or False"),
        ({"relative_bias": torch.ones(4, 3, 4)}, r"relative_bias must be \[4, 3, 3\]"),
        ({"extra_keys": torch.ones(1, 4, 3, 8)}, "extra_values must be a tensor"),
        (
            {"extra_keys": torch.ones(1, 4, 3, 8), "extra_values": torch.ones(1, 4, 2, 8)},
            "extra_values must be",
        ),
        ({"q": torch.ones(1, 4, 2, 21, 8)}, "k must have the dtype, device, batch and grid"),
        ({"q": torch.ones(1, 6, 2, 20, 8)}, "heads of k must divide 6"),
        ({"q": torch.ones(1, 4, 2, 2, 2, 2, 8)}, "1 to 3 axes"),
        ({"v": torch.ones(1, 4, 2, 20, 257)}, "1 to 256, got 257"),
        ({"dropout": 1}, "dropout must be"),
    ],
)
def test_refusals(options, words):
    x = torch.ones(1, 4, 2, 20, 8)
    with pytest.raises(ValueError, match=words):
        heed.neighborhood_attention(**{"q": x, "k": x, "v": x, "window": 2, **options})


def test_refusals_of_the_pair():
    x = torch.ones(1, 4, 6, 6, 8)
    with pytest.raises(ValueError, match="window 100000"):
        heed.neighborhood_qk(x, x, 100_000)
    with pytest.raises(ValueError, match="a slot for each of the 9 keys"):
        heed.neighborhood_av(x, x, 3)


@pytest.mark.parametrize("scale", [1e4, 1e8, 3e15])
def test_a_huge_scale_picks_one_key_in_both_directions(device, scale):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 2, 6, 7, 12, device=device, requires_grad=True) for _ in range(3))
    out = heed.neighborhood_attention(q, k, v, 3, scale=scale)
    dq, dk, dv = torch.autograd.grad(out.sum(), (q, k, v))
    assert all(x.isfinite().all() for x in (out, dq, dk))
    assert dv.isfinite().all()
    if device == "cpu" or scale < 1e5:  # a GPU's log-sum-exp is rounded on its way to base 2 and back
        torch.testing.assert_close(dv.sum((2, 3)).cpu(), torch.full((1, 2, 12), 42.0), atol=0.05, rtol=0)
