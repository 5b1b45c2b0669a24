"""heed's models in PyTorch, and their training step."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench import lora
from bench.lora import Lora

FASTEST_FIRST = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


@dataclass(frozen=True)
class Forecast:
    series: int
    horizon: int
    patch: int
    stride: int
    mlp_width: int


@dataclass(frozen=True)
class Setting:
    layers: int
    width: int
    heads: int
    vocabulary: int
    batch: int
    context: int
    dropout: float = 0.0
    linear_bias: bool = True
    qwen: tuple[int, int] | None = None  # the key heads and the MLP's width, for a Qwen2 in place of a GPT-2
    qkv_bias: bool = True  # without it, that Qwen2 is a Llama
    compiles_blocks: bool = False  # one compiled block serves every layer, which spares minutes of compiling
    forecast: Forecast | None = None  # for a patch forecaster, which runs in tf32
    lora: Lora | None = None  # for a frozen Qwen3 with adapters


class Block(nn.Module):
    def __init__(self, setting: Setting) -> None:
        super().__init__()
        width, bias = setting.width, setting.linear_bias
        self.heads, self.dropout, self.causal = setting.heads, setting.dropout, not setting.forecast
        mlp_width = setting.forecast.mlp_width if setting.forecast else 4 * width
        self.attention_norm = nn.LayerNorm(width, bias=bias)
        self.qkv = nn.Linear(width, 3 * width, bias)
        self.projection = nn.Linear(width, width, bias)
        self.mlp_norm = nn.LayerNorm(width, bias=bias)
        self.up = nn.Linear(width, mlp_width, bias)
        self.down = nn.Linear(mlp_width, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        packed = self.qkv(self.attention_norm(x)).view(*x.shape[:2], 3, self.heads, -1)
        q, k, v = (part.transpose(1, 2) for part in packed.unbind(2))
        mixed = functional.scaled_dot_product_attention(
            q, k, v, dropout_p=self.dropout, is_causal=self.causal
        )
        x = x + functional.dropout(self.projection(mixed.transpose(1, 2).reshape(x.shape)), self.dropout)
        hidden = functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh")
        return x + functional.dropout(self.down(hidden), self.dropout)


class LanguageModel(nn.Module):
    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self.dropout = setting.dropout
        self.embedding = nn.Parameter(torch.empty(setting.vocabulary, setting.width))
        self.positions = nn.Parameter(torch.empty(setting.context, setting.width))
        self.blocks = nn.Sequential(*(Block(setting) for _ in range(setting.layers)))
        self.norm = nn.LayerNorm(setting.width, bias=setting.linear_bias)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = functional.dropout(functional.embedding(tokens, self.embedding) + self.positions, self.dropout)
        logits = functional.linear(self.norm(self.blocks(x)), self.embedding)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Forecaster(nn.Module):
    """Takes normalised histories, as heed's loader delivers them."""

    def __init__(self, setting: Setting, forecast: Forecast) -> None:
        super().__init__()
        self.dropout, self.patch, self.stride = setting.dropout, forecast.patch, forecast.stride
        tokens = (setting.context - forecast.patch) // forecast.stride + 2
        self.embed = nn.Linear(forecast.patch, setting.width)
        self.positions = nn.Parameter(0.02 * torch.randn(tokens, setting.width))
        self.blocks = nn.Sequential(*(Block(setting) for _ in range(setting.layers)))
        self.norm = nn.LayerNorm(setting.width)
        self.head = nn.Linear(tokens * setting.width, forecast.horizon, bias=False)
        nn.init.zeros_(self.head.weight)

    def forward(self, history: Tensor, future: Tensor) -> Tensor:
        padded = torch.cat([history, history[:, -1:].expand(-1, self.stride)], -1)
        x = self.embed(padded.unfold(-1, self.patch, self.stride)) + self.positions
        x = self.norm(self.blocks(functional.dropout(x, self.dropout)))
        return functional.mse_loss(self.head(x.flatten(1)), future)


class QwenBlock(nn.Module):
    def __init__(self, width: int, heads: int, kv_heads: int, mlp_width: int, qkv_bias: bool) -> None:
        super().__init__()
        self.head_counts = [heads, kv_heads, kv_heads]
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(width, 1e-6) for _ in range(2))
        self.qkv = nn.Linear(width, sum(self.head_counts) * width // heads, qkv_bias)
        self.projection = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 2 * mlp_width, bias=False)
        self.down = nn.Linear(mlp_width, width, bias=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def turned(heads: Tensor) -> Tensor:
            a, b = heads.chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(heads.dtype)

        packed = self.qkv(self.attention_norm(x)).view(*x.shape[:2], sum(self.head_counts), -1)
        q, k, v = packed.transpose(1, 2).split(self.head_counts, 1)
        mixed = functional.scaled_dot_product_attention(
            turned(q), turned(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.projection(mixed.transpose(1, 2).reshape(x.shape))
        gate, value = self.up(self.mlp_norm(x)).chunk(2, -1)
        out: Tensor = x + self.down(functional.silu(gate) * value)
        return out


class Qwen(nn.Module):
    def __init__(self, setting: Setting, kv_heads: int, mlp_width: int, compiles_blocks: bool) -> None:
        super().__init__()
        width, size = setting.width, setting.width // setting.heads
        angles = torch.outer(torch.arange(setting.context), 1e6 ** -(torch.arange(0, size, 2) / size))
        self.cos, self.sin = angles.cos(), angles.sin()
        self.embedding = nn.Parameter(torch.empty(setting.vocabulary, width))
        self.blocks = nn.ModuleList(
            QwenBlock(width, setting.heads, kv_heads, mlp_width, setting.qkv_bias)
            for _ in range(setting.layers)
        )
        self.norm = nn.RMSNorm(width, 1e-6)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)
        self.run_loss: Callable[[Tensor, Tensor], Tensor] = self.loss
        if compiles_blocks:
            self.run_loss = torch.compile(self.loss, dynamic=False)
            for block in self.blocks:
                block.compile(dynamic=False)

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        logits = functional.linear(self.norm(x), self.embedding)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = functional.embedding(tokens, self.embedding)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return self.run_loss(x, targets)


def model_and_batch(setting: Setting, compiled: bool = False) -> tuple[nn.Module, list[Tensor]]:
    if forecast := setting.forecast:
        rows = setting.batch * forecast.series
        return Forecaster(setting, forecast), [
            torch.randn(rows, n) for n in (setting.context, forecast.horizon)
        ]
    model: nn.Module
    if setting.lora:
        model = lora.Model(
            setting.layers, setting.width, setting.heads, setting.vocabulary, setting.lora, compiled
        )
    elif setting.qwen:
        model = Qwen(setting, *setting.qwen, compiled and setting.compiles_blocks)
    else:
        model = LanguageModel(setting)
    return model, [torch.randint(setting.vocabulary, (setting.batch, setting.context)) for _ in range(2)]


def training_step(setting: Setting, device: str, compiled: bool) -> tuple[Callable[[], Tensor], int]:
    """A step on one random batch, which returns the loss, and the count of parameters."""
    on_gpu = device == "cuda"
    if on_gpu and setting.forecast:
        torch.set_float32_matmul_precision("high")
    with torch.device(device):
        model, batch = model_and_batch(setting, compiled)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True, capturable=on_gpu)
    forward = torch.compile(model) if compiled and not (setting.lora or setting.compiles_blocks) else model

    def step() -> Tensor:
        with (
            torch.autocast(device, torch.bfloat16, enabled=on_gpu and not setting.forecast),
            sdpa_kernel(FASTEST_FIRST, set_priority=True),
        ):
            loss: Tensor = forward(*batch)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, sum(parameter.numel() for parameter in model.parameters())
