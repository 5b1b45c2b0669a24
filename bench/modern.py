"""`recipe: modern` in plain PyTorch, with heed's names for the weights and the settings."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Config = dict[str, Any]  # as `train check` prints it
Weights = dict[str, Tensor]


def stacked_rows(name: str, model: Config) -> list[int]:
    """The rows of each matrix in one of a block's weights."""
    kv_width = model["width"] // model["heads"] * model["kv_heads"]
    if name.endswith("qkv.weight"):
        return [model["width"], kv_width, kv_width]
    if name.endswith("up.weight"):
        return [model["mlp_width"]] * (2 if model["activation"] == "swiglu" else 1)
    return [model["width"]]


def starting_weights(model: Config, vocabulary: int) -> Weights:
    width = model["width"]
    weights = {"tokens": 0.02 * torch.randn(vocabulary, width), "head": torch.zeros(vocabulary, width)}
    gains = {"embedding_norm": width, "last_norm": width}
    for block in (f"blocks.{layer}" for layer in range(model["layers"])):
        for name in (f"{block}.attention.qkv.weight", f"{block}.mlp.up.weight"):
            deviation = 0.02 * math.sqrt(max(1, 384 / width))
            weights[name] = deviation * torch.randn(sum(stacked_rows(name, model)), width)
        weights[f"{block}.attention.out.weight"] = torch.zeros(width, width)
        weights[f"{block}.mlp.down.weight"] = torch.zeros(width, model["mlp_width"])
        gains |= {f"{block}.{part}_norm": width for part in ("attention", "mlp")}
        gains |= {f"{block}.attention.{part}_norm": width // model["heads"] for part in "qk"}
    return weights | {f"{name}.weight": torch.ones(size) for name, size in gains.items()}


def mean_loss(weights: Weights, windows: Tensor, model: Config, dtype: torch.dtype) -> Tensor:
    size = model["width"] // model["heads"]
    speeds = model["rotary_base"] ** -(torch.arange(0, size, 2, device=windows.device) / size)
    angles = torch.outer(torch.arange(windows.shape[1] - 1, device=windows.device), speeds)

    def norm(x: Tensor, name: str) -> Tensor:
        gain = weights[f"{name}_norm.weight"].to(dtype)
        return functional.rms_norm(x, gain.shape, gain, model["norm_epsilon"])

    def linear(x: Tensor, name: str) -> Tensor:
        return functional.linear(x, weights[name].to(dtype))

    def rope(heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return (
            heads * angles.cos().repeat(1, 2) + torch.cat([-second, first], -1) * angles.sin().repeat(1, 2)
        ).to(dtype)

    x = norm(functional.embedding(windows[:, :-1], weights["tokens"]).to(dtype), "embedding")
    for layer in range(model["layers"]):
        attention, mlp = f"blocks.{layer}.attention", f"blocks.{layer}.mlp"
        packed = (
            linear(norm(x, attention), f"{attention}.qkv.weight").unflatten(2, (-1, size)).transpose(1, 2)
        )
        q, k, v = packed.tensor_split([model["heads"], model["heads"] + model["kv_heads"]], 1)
        q, k = rope(norm(q, f"{attention}.q")), rope(norm(k, f"{attention}.k"))
        mixed = functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=model["kv_heads"] < model["heads"]
        )
        x = x + linear(mixed.transpose(1, 2).flatten(2), f"{attention}.out.weight")
        hidden = linear(norm(x, mlp), f"{mlp}.up.weight")
        if model["activation"] == "swiglu":
            gates, values = hidden.chunk(2, -1)
            hidden = functional.silu(gates) * values
        else:
            hidden = hidden.relu() ** 2
        x = x + linear(hidden, f"{mlp}.down.weight")
    logits = model["logit_cap"] * (linear(norm(x, "last"), "head").float() / model["logit_cap"]).tanh()
    return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def muon_updates(gradients: Tensor, momentum: Tensor, beta: float, dtype: torch.dtype) -> Tensor:
    """For a stack of matrices. It also moves the momentum."""
    momentum.mul_(beta).add_(gradients, alpha=1 - beta)
    blend = beta * momentum + (1 - beta) * gradients
    x = functional.normalize(blend.flatten(1), eps=1e-7).view_as(blend).to(dtype)
    tallness = x.shape[1] / x.shape[2]
    for _ in range(5):
        gram = x.mT @ x if tallness > 1 else x @ x.mT
        polynomial = gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315)
        x = x.baddbmm(*((x, polynomial) if tallness > 1 else (polynomial, x)), beta=3.4445)
    return math.sqrt(max(1, tallness)) * x.float()


class Trainer:
    """Trains the given weights in place, with Muon and AdamW on the wsd schedule."""

    def __init__(self, weights: Weights, config: Config, dtype: torch.dtype, compiled: bool = False) -> None:
        self.weights = {name: weight.requires_grad_() for name, weight in weights.items()}
        self.model, self.options, self.dtype = config["model"], config["optimizer"], dtype
        self.mean_loss = torch.compile(mean_loss, dynamic=False) if compiled else mean_loss
        self.muon_updates = torch.compile(muon_updates, dynamic=False) if compiled else muon_updates
        by_role = defaultdict(list)
        self.by_shape = defaultdict(list)  # the weight and the rows of each matrix
        for name, weight in weights.items():
            weight.grad = None
            if weight.dim() == 1 or name in ("tokens", "head"):
                by_role[{"tokens": "embedding", "head": "output"}.get(name, "vector")].append(weight)
                continue
            first = 0
            for rows in stacked_rows(name, self.model):
                self.by_shape[rows, weight.shape[1]].append((weight, slice(first, first + rows)))
                first += rows
        self.momenta = {
            shape: weights["head"].new_zeros(len(alike), *shape) for shape, alike in self.by_shape.items()
        }
        decay = self.options["weight_decay"]
        groups = [
            {"params": alike, "role": role, "weight_decay": decay * (role != "vector")}
            for role, alike in by_role.items()
        ]
        self.adamw = torch.optim.AdamW(
            groups, betas=tuple(self.options["betas"]), eps=self.options["epsilon"], fused=True
        )

    def learning_rate(self, step: int, steps: int) -> float:
        peak, least, warmup = (self.options[key] for key in ("lr", "min_lr", "warmup"))
        if step <= warmup:
            return float(peak * step / warmup)
        left = (steps - step) / max(1, steps - warmup - 1)
        return float(least + (peak - least) * min(1, left / self.options["decay_share"]))

    def step(self, windows: Tensor, step: int, steps: int) -> Tensor:
        """Takes this step, which counts from 1, and returns the loss before it."""
        loss = self.mean_loss(self.weights, windows, self.model, self.dtype)
        torch.autograd.backward(loss)
        if self.options["clip"]:
            torch.nn.utils.clip_grad_norm_(self.weights.values(), self.options["clip"])
        rates = {role: rate * self.learning_rate(step, steps) for role, rate in self.options["rates"].items()}
        for group in self.adamw.param_groups:
            group["lr"] = rates[group["role"]]
        self.adamw.step()
        for shape, alike in self.by_shape.items():
            gradients = torch.stack([weight.grad[rows] for weight, rows in alike if weight.grad is not None])
            updates = self.muon_updates(gradients, self.momenta[shape], self.options["momentum"], self.dtype)
            matrices = [weight.detach()[rows] for weight, rows in alike]
            if self.options["weight_decay"]:
                torch._foreach_mul_(matrices, 1 - rates["matrix"] * self.options["weight_decay"])
            torch._foreach_add_(matrices, list(updates), alpha=-rates["matrix"])
        for weight in self.weights.values():
            weight.grad = None
        return loss.detach()
