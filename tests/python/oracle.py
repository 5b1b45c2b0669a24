"""Attention by its quadratic formula, and the rule for how close heed must come to it."""

import math

import pytest
import torch

import heed

EPSILON = {torch.bfloat16: 2**-8, torch.float16: 2**-11}


def naive(q, k, v, *, causal=False, window=None, scale=None, factors=1, magnitudes=False, **terms):
    """Returns the output, the log-sum-exp and the weights, computed in q's dtype.

    With `magnitudes`, a bias's gradient sums the magnitudes of its terms.
    """
    (_, heads, queries, dim), keys = q.shape, k.shape[2]
    k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    j = torch.arange(keys, device=q.device)
    distance = j - (torch.arange(queries, device=q.device)[:, None] + keys - queries)

    scores = q @ k.transpose(2, 3) * (dim**-0.5 if scale is None else scale)
    if terms.get("softcap") is not None:
        scores = (scores / terms["softcap"]).tanh() * terms["softcap"]
    if "bias" in terms:
        scores = scores + terms["bias"].to(q.dtype)
    if "relative_bias" in terms:
        radius = terms["relative_bias"].shape[1] // 2
        scores = scores + terms["relative_bias"][:, distance.clamp(-radius, radius) + radius].to(q.dtype)
    if "alibi_slopes" in terms:
        scores = scores - (terms["alibi_slopes"][:, None, None] * distance.abs()).to(q.dtype)
    if magnitudes and scores.requires_grad:
        scores.register_hook(torch.abs)

    left, right = (math.inf if side is None else side for side in window or (None, None))
    seen = (scores > -math.inf) & (distance >= -left) & (distance <= (0 if causal else right))
    if "mask" in terms:
        seen = seen & terms["mask"]
    if "key_lengths" in terms:
        seen = seen & (j < terms["key_lengths"][:, None, None, None])
    if "documents" in terms:
        seen = seen & (terms["documents"][:, None, :, None] == terms["documents"][:, None, None, :])

    if "sinks" in terms:
        sinks = terms["sinks"].to(q.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
        if magnitudes and sinks.requires_grad:
            sinks.register_hook(torch.abs)
        seen = torch.cat([seen.expand(scores.shape), sinks > -math.inf], -1)
        scores = torch.cat([scores, sinks], -1)

    blind = ~seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen, -math.inf).masked_fill(blind, 0)
    weights = scores.softmax(-1).masked_fill(blind, 0)[..., :keys] * factors
    return weights @ v, scores.logsumexp(-1).masked_fill(blind[..., 0], -math.inf), weights


def leaves(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]


def with_gradients(results, inputs):
    """The named results, and each input's gradient of a sum of them with fixed random weights."""
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in results.values()]
    wanted = {f"d_{name}": x for name, x in inputs.items() if torch.is_tensor(x) and x.requires_grad}
    gradients = torch.autograd.grad(list(results.values()), list(wanted.values()), weights)
    return {**results, **dict(zip(wanted, gradients, strict=True))}


def naive_lightning(q, k, v, slopes=None, causal=True, scale=1.0, normalize=False, documents=None):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    weights = scale * q @ k.mT
    if slopes is not None:
        positions = torch.arange(q.shape[2], device=q.device)
        weights = weights * (-slopes.view(-1, 1, 1) * (positions[:, None] - positions).abs()).exp().to(
            q.dtype
        )
    if documents is not None:
        weights = weights * (documents[:, None, :, None] == documents[:, None, None, :])
    weights = weights.tril() if causal else weights
    return weights @ v / (weights.sum(-1, keepdim=True) + 1e-6) if normalize else weights @ v


def grid_pairs(grid, window, dilation=1, stride=1, causal=False):
    """Two [tokens, tokens]: whether a query sees a key, and the pair's entry in a flattened relative bias."""
    options = (
        x if isinstance(x, (tuple, list)) else [x] * len(grid) for x in (window, dilation, stride, causal)
    )
    seen, entries = torch.ones(1, 1, dtype=torch.long), torch.zeros(1, 1, dtype=torch.long)
    for length, k, d, s, is_causal in zip(grid, *options, strict=True):
        own = torch.zeros(length, length, dtype=torch.long)
        for i in range(length):
            p, n = i // d, len(range(i % d, length, d))
            c = min(p // s * s + (s - 1 if is_causal else s // 2), n - 1)
            start = max(c - k + 1, 0) if is_causal else min(max(c - k // 2, 0), n - k)
            own[i, i % d :: d][start : p + 1 if is_causal else start + k] = 1
        offsets = (torch.arange(length) - torch.arange(length)[:, None]) // d + k - 1
        entries = torch.kron(entries * (2 * k - 1), own) + torch.kron(seen, offsets * own)
        seen = torch.kron(seen, own)
    return seen.bool(), entries * seen


def naive_neighborhood(
    q,
    k,
    v,
    window,
    *,
    relative_bias=None,
    extra_keys=None,
    extra_values=None,
    scale=None,
    softcap=None,
    return_lse=False,
    **options,
):
    grid = q.shape[2:-1]
    mask, entries = (x.to(q.device) for x in grid_pairs(grid, window, **options))
    bias = q.new_zeros(mask.shape) if relative_bias is None else relative_bias.flatten(1)[:, entries]
    q, k, v = (x.flatten(2, -2) for x in (q, k, v))
    if extra_keys is not None:
        k, v, more = torch.cat([k, extra_keys], 2), torch.cat([v, extra_values], 2), (0, extra_keys.shape[2])
        mask, bias = torch.nn.functional.pad(mask, more, value=True), torch.nn.functional.pad(bias, more)
    results = naive(q, k, v, mask=mask, bias=bias, scale=scale, softcap=softcap)
    out, lse = (x.unflatten(2, grid) for x in results[:2])
    return (out, lse) if return_lse else out


def largest_error(found, exact):
    return torch.where(found == exact, 0, found.double() - exact).abs().max().item()  # −∞ equals −∞


def size(x):
    return max(1, x.nan_to_num(neginf=0).abs().max().item())


def assert_close(arguments, attention=heed.attention, results=("out",), factors=None, slack=4, **heed_only):
    """Checks the results that are named, and every gradient, against the formula in double precision."""

    def by_formula(inputs, magnitudes=False):
        scaled = 1 if factors is None else factors.to(inputs["q"].dtype)
        everything = dict(
            zip(
                ("out", "lse", "weights"), naive(**inputs, factors=scaled, magnitudes=magnitudes), strict=True
            )
        )
        return with_gradients({name: everything[name] for name in results}, inputs)

    def doubled(x):
        is_float = torch.is_tensor(x) and x.is_floating_point()
        return x.detach().double().requires_grad_(x.requires_grad) if is_float else x

    dtype = arguments["q"].dtype
    if dtype == torch.float16 and not arguments["q"].is_cuda and torch.__version__ < "2.2":
        pytest.skip("this PyTorch has no fp16 arithmetic on the CPU")
    returned = attention(**arguments, **heed_only, **{f"return_{name}": True for name in results[1:]})
    found = with_gradients(
        dict(zip(results, returned if results[1:] else [returned], strict=True)), arguments
    )
    in_double = {name: doubled(x) for name, x in arguments.items()}
    exact, rounded, summed = (
        by_formula(in_double),
        by_formula(arguments),
        by_formula(in_double, magnitudes=True),
    )
    assert found["out"].dtype == dtype
    for name, right in exact.items():
        if dtype == torch.float32:
            allowed = 1e-4 * size(right)
        else:  # the slack covers chance on a few values, such as a long sum into a bias
            chance = (
                slack * EPSILON[dtype] * size(summed[name] if name.endswith(("bias", "sinks")) else right)
            )
            allowed = 2 * largest_error(rounded[name], right) + 1e-5 + chance
        assert found[name].shape == right.shape, name
        assert largest_error(found[name], right) <= allowed, name


def gated_recurrence(q, k, v, beta, log_decay, scale=1.0, documents=None, initial_state=None):
    heads = max(q.shape[1], v.shape[1])
    q, k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (q, k, v))
    state = q.new_zeros(*q.shape[:2], q.shape[3], v.shape[3]) if initial_state is None else initial_state
    rows = []
    for t in range(q.shape[2]):
        state = state * log_decay[:, :, t, None, None].exp()
        if documents is not None and t > 0:
            state = state * (documents[:, t] == documents[:, t - 1]).view(-1, 1, 1, 1)
        key, value = k[:, :, t, None], v[:, :, t, None]
        state = state + key.mT @ (
            value if beta is None else beta[:, :, t, None, None] * (value - key @ state)
        )
        rows.append(scale * q[:, :, t, None] @ state)
    return torch.cat(rows, 2), state
