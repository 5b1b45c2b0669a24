"""The examples in the docs run, and the ported ones compute what they replace."""

import importlib.util
import itertools
import re
import sys
import types
from pathlib import Path

import pytest
import torch

from oracle import gated_recurrence, grid_pairs, naive, naive_lightning, naive_neighborhood

ROOT = Path(__file__).resolve().parents[2]


def python_blocks(page):
    text = (ROOT / page).read_text(encoding="utf-8") if (ROOT / page).exists() else ""
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def flash_attn_func(q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1)):
    window = [None if side == -1 else side for side in window_size]
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return naive(*heads_first, scale=softmax_scale, causal=causal, window=window)[0].transpose(1, 2)


def flash_attn_varlen_func(q, k, v, starts, *_, causal=False):
    parts = [[x[None, begin:end] for x in (q, k, v)] for begin, end in itertools.pairwise(starts)]
    return torch.cat([flash_attn_func(*part, causal=causal)[0] for part in parts])


def chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=False):
    if use_qk_l2norm_in_kernel:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    heads_first = (x if x is None else x.transpose(1, 2).float() for x in (q, k, v, beta, g))
    return gated_recurrence(*heads_first, scale=q.shape[-1] ** -0.5)[0].transpose(1, 2).to(v.dtype), None


def chunk_simple_gla(q, k, v, g):
    return chunk_gated_delta_rule(q, k, v, g, None)


def na2d(
    q, k, v, kernel_size, stride=1, dilation=1, is_causal=False, additional_keys=None, additional_values=None
):
    q, k, v, keys, values = (x.movedim(-2, 1) for x in (q, k, v, additional_keys, additional_values))
    options = {"stride": stride, "dilation": dilation, "causal": is_causal}
    return naive_neighborhood(q, k, v, kernel_size, extra_keys=keys, extra_values=values, **options).movedim(
        1, -2
    )


def na2d_qk(q, k, kernel_size, rpb):
    seen, entries = grid_pairs(q.shape[2:-1], kernel_size)
    scores = q.flatten(2, 3) @ k.flatten(2, 3).mT + rpb.flatten(1)[:, entries]
    return scores[:, :, seen].view(*q.shape[:-1], -1)


def na2d_av(weights, v, kernel_size):
    seen, _ = grid_pairs(v.shape[2:-1], kernel_size)
    dense = v.new_zeros(*v.shape[:2], *seen.shape).masked_scatter(seen.to(v.device), weights)
    return (dense @ v.flatten(2, 3)).view(v.shape)


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_examples_run(page):
    if not python_blocks(page):
        pytest.skip(f"{page} has no Python example")
    names = {}
    exec("\n".join(python_blocks(page)), names)
    assert names["out"].isfinite().all()
    assert names["q"].grad.isfinite().all()


def test_ported_code_gives_the_same_result(monkeypatch):
    if not (torch.cuda.is_available() and importlib.util.find_spec("flash_attn")):
        documented = types.ModuleType("flash_attn")
        documented.flash_attn_func, documented.flash_attn_varlen_func = (
            flash_attn_func,
            flash_attn_varlen_func,
        )
        monkeypatch.setitem(sys.modules, "flash_attn", documented)
    if not (torch.cuda.is_available() and importlib.util.find_spec("lightning_attn")):
        documented = types.ModuleType("lightning_attn.ops")
        documented.lightning_attn_func = naive_lightning
        monkeypatch.setitem(sys.modules, "lightning_attn", types.ModuleType("lightning_attn"))
        monkeypatch.setitem(sys.modules, "lightning_attn.ops", documented)
    documented = types.ModuleType("fla.ops")  # its kernels would take minutes to compile
    documented.chunk_gated_delta_rule, documented.chunk_simple_gla = chunk_gated_delta_rule, chunk_simple_gla
    monkeypatch.setitem(sys.modules, "fla", types.ModuleType("fla"))
    monkeypatch.setitem(sys.modules, "fla.ops", documented)
    documented = types.ModuleType("natten.functional")  # no release has both the stride and the unfused pair
    documented.na2d, documented.na2d_qk, documented.na2d_av = na2d, na2d_qk, na2d_av
    monkeypatch.setitem(sys.modules, "natten", types.ModuleType("natten"))
    monkeypatch.setitem(sys.modules, "natten.functional", documented)
    blocks, names = python_blocks("docs/porting.md"), {}
    assert blocks
    for block in blocks:
        exec(block, names)
        before, after = names.pop("before"), names.pop("after")
        assert before.shape == after.shape, block
        assert (before - after).abs().max() < (1e-4 if before.dtype == torch.float32 else 1e-2), block
