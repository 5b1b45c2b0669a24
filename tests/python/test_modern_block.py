"""A small model with every key of the modern block, beside the same model in plain PyTorch."""

import json
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.nn import functional

from test_pretrained import TRAIN, Folder

safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.skipif(not TRAIN.is_file(), reason="the trainer is not built; HEED_TRAIN names it")

LAYERS, HEADS, KV_HEADS, HEAD_SIZE, CONTEXT, CAP, LR = 2, 4, 2, 6, 21, 3, 0.01
CONFIG = f"""
run: {{precision: fp32}}
data: {{validation: 0, context: {CONTEXT}, vocabulary: 37}}
model: {{layers: {LAYERS}, width: 20, heads: {HEADS}, kv_heads: {KV_HEADS}, head_size: {HEAD_SIZE},
  norm: rms, positions: rotary, linear_bias: false, tie_embeddings: false,
  qk_norm: true, activation: relu2, logit_cap: {CAP}, zero_init: true, embedding_norm: true}}
optimizer: {{betas: [0, 0.99], warmup: 0, schedule: constant, weight_decay: 0, clip: 0}}
train: {{batch: 1, log_every: 1}}
predict: {{tokens: 0}}
"""


def rope(x: Tensor) -> Tensor:
    """Takes each pair of elements of [heads, length, size] as a complex number, and turns it."""
    angles = torch.outer(torch.arange(CONTEXT), 1e4 ** (-torch.arange(0, HEAD_SIZE, 2).double() / HEAD_SIZE))
    turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], -1)


def loss_of(weights: dict[str, Tensor], ids: Tensor) -> Tensor:
    def norm(x: Tensor, name: str) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], eps=1e-5)

    def linear(x: Tensor, name: str) -> Tensor:
        return x @ weights[f"{name}.weight"].T

    x = norm(weights["tokens"][ids[:-1]], "embedding_norm")
    for block in (f"blocks.{i}" for i in range(LAYERS)):
        packed = linear(norm(x, f"{block}.attention_norm"), f"{block}.attention.qkv")
        q, k, v = packed.view(CONTEXT, -1, HEAD_SIZE).transpose(0, 1).split([HEADS, KV_HEADS, KV_HEADS])
        q, k = rope(norm(q, f"{block}.attention.q_norm")), rope(norm(k, f"{block}.attention.k_norm"))
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + linear(mixed.transpose(0, 1).flatten(1), f"{block}.attention.out")
        hidden = linear(norm(x, f"{block}.mlp_norm"), f"{block}.mlp.up")
        x = x + linear(hidden.clamp(min=0) ** 2, f"{block}.mlp.down")
    logits = norm(x, "last_norm") @ weights["head"].T
    return functional.cross_entropy(torch.tanh(logits / CAP) * CAP, ids[1:])


def weights_of(run: Path) -> dict[str, Tensor]:
    stored = safetensors.load_file(run / "last/model.safetensors")
    return {name: weight.double().requires_grad_() for name, weight in stored.items()}


def test_losses_and_gradients_follow_pytorch(tmp_path: Path, device: str) -> None:
    train = Folder(tmp_path, device)
    (tmp_path / "modern.yaml").write_text(CONFIG)
    ids = torch.randint(37, [CONTEXT + 1])  # With one window's worth of tokens, every example is the same.
    common = ["modern.yaml", train.shard("example.bin", ids.tolist())]

    train(*common, "dir=start", "steps=1", "lr=0")
    train(*common, "dir=trained", "steps=10", f"lr={LR}")
    weights = weights_of(tmp_path / "start")
    optimizer, expected = torch.optim.Adam(weights.values(), lr=LR, betas=(0.0, 0.99)), []
    for _ in range(10):
        optimizer.zero_grad()
        loss = loss_of(weights, ids)
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    log = (tmp_path / "trained/metrics.jsonl").read_text()
    assert [json.loads(line)["loss"] for line in log.splitlines()] == pytest.approx(expected, abs=1e-4)
    assert expected[-1] < expected[0] - 1

    # Without momentum, the first moment is the last gradient.
    train(*common, "dir=probe", "from=trained/last", "steps=1", "lr=0")
    moments = safetensors.load_file(tmp_path / "probe/last/optimizer.safetensors")
    weights = weights_of(tmp_path / "trained")
    loss_of(weights, ids).backward()
    for name, weight in weights.items():
        assert weight.grad is not None
        assert (moments[f"first_moment.{name}"] - weight.grad).norm() < 1e-4 * weight.grad.norm(), name
