"""A frozen Qwen3 in 16 bits with PEFT's adapters, as PyTorch runs it fastest."""

import json
import math
import struct
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


@dataclass(frozen=True)
class Lora:
    rank: int
    kv_heads: int
    head_size: int
    mlp_width: int
    tie_embeddings: bool
    recompute: bool


def write_checkpoint(folder: Path, layers: int, width: int, heads: int, vocabulary: int, own: Lora) -> None:
    """Random weights of that shape, as Hugging Face publishes a model, for heed's `model.from`."""
    config = {
        "model_type": "qwen3",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": own.kv_heads,
        "head_dim": own.head_size,
        "intermediate_size": own.mlp_width,
        "vocab_size": vocabulary,
        "tie_word_embeddings": own.tie_embeddings,
    }
    queries, keys = heads * own.head_size, own.kv_heads * own.head_size
    block = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), [width]),
        **dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), [own.head_size]),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), [keys, width]),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), [own.mlp_width, width]),
        "self_attn.q_proj": [queries, width],
        "self_attn.o_proj": [width, queries],
        "mlp.down_proj": [width, own.mlp_width],
    }
    shapes = {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in block.items()}
    shapes |= {"model.embed_tokens": [vocabulary, width], "model.norm": [width]}
    shapes |= {} if own.tie_embeddings else {"lm_head": [vocabulary, width]}
    header, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 2 * math.prod(shape)
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    noise, ones = (x.view(torch.uint8).numpy() for x in (frozen(4099, 4099).flatten(), frozen(4099)))
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for shape in shapes.values():
            source, size = noise if len(shape) == 2 else ones, 2 * math.prod(shape)
            file.writelines(source[: size - done].data for done in range(0, size, len(source)))


def frozen(*shape: int) -> nn.Parameter:
    weights = torch.empty(shape, dtype=torch.bfloat16)
    return nn.Parameter(weights.normal_(std=0.01) if len(shape) == 2 else weights.fill_(1), False)


class Adapted(nn.Module):
    """Several projections of one input share a matmul, and each has an adapter of its own."""

    def __init__(self, inputs: int, outputs: list[int], rank: int) -> None:
        super().__init__()
        self.outputs, self.rank = outputs, rank
        self.weight = frozen(sum(outputs), inputs)
        self.a = nn.Parameter(torch.randn(len(outputs) * rank, inputs) * inputs**-0.5)
        self.b = nn.ParameterList(torch.zeros(count, rank) for count in outputs)

    def forward(self, x: Tensor) -> list[Tensor]:
        plain = functional.linear(x, self.weight).split(self.outputs, -1)
        narrow = functional.linear(x, self.a).split(self.rank, -1)
        return [y + functional.linear(z, b) for y, z, b in zip(plain, narrow, self.b, strict=True)]


def normed(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, 1e-6).to(x.dtype)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, own: Lora) -> None:
        super().__init__()
        self.size = own.head_size
        self.attention_norm, self.mlp_norm = frozen(width), frozen(width)
        self.q_norm, self.k_norm = frozen(self.size), frozen(self.size)
        self.qkv = Adapted(width, [n * self.size for n in (heads, own.kv_heads, own.kv_heads)], own.rank)
        self.out = Adapted(heads * self.size, [width], own.rank)
        self.up = Adapted(width, [own.mlp_width] * 2, own.rank)
        self.down = Adapted(own.mlp_width, [width], own.rank)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def turned(heads: Tensor, weight: Tensor) -> Tensor:
            a, b = normed(heads, weight).chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(heads.dtype)

        projected = self.qkv(normed(x, self.attention_norm))
        q, k, v = (part.unflatten(-1, (-1, self.size)).transpose(1, 2) for part in projected)
        mixed = functional.scaled_dot_product_attention(
            turned(q, self.q_norm), turned(k, self.k_norm), v, is_causal=True, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))[0]
        gate, value = self.up(normed(x, self.mlp_norm))
        out: Tensor = x + self.down(functional.silu(gate) * value)[0]
        return out


class Model(nn.Module):
    """One compiled block serves every layer, which spares minutes of compiling."""

    def __init__(
        self, layers: int, width: int, heads: int, vocabulary: int, own: Lora, compiled: bool
    ) -> None:
        super().__init__()
        self.own = own
        self.embedding, self.norm = frozen(vocabulary, width), frozen(width)
        self.head = self.embedding if own.tie_embeddings else frozen(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, heads, own) for _ in range(layers))
        self.run_block = torch.compile(self.through, dynamic=False, disable=not compiled)
        self.run_loss = torch.compile(self.loss, dynamic=False, disable=not compiled)

    def through(self, block: nn.Module, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        out: Tensor = (
            checkpoint(block, x, cos, sin, use_reentrant=False) if self.own.recompute else block(x, cos, sin)
        )
        return out

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        logits = functional.linear(normed(x, self.norm), self.head)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        size, device = self.own.head_size, tokens.device
        rates = 1e6 ** -(torch.arange(0, size, 2, device=device) / size)
        angles = torch.outer(torch.arange(tokens.shape[1], device=device), rates)
        cos, sin = angles.cos(), angles.sin()
        x = functional.embedding(tokens, self.embedding).requires_grad_()  # as in the later layers
        for block in self.blocks:
            x = self.run_block(block, x, cos, sin)
        return self.run_loss(x, targets)
