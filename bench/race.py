"""Trains one config in heed and in compiled PyTorch, and prints each loss and time: python3 -m bench.race"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from bench import modern, record, twin

# The twin has no code for other values of these.
OF_THE_RECIPE = {"optimizer.name", "optimizer.schedule", "data.order"} | {
    f"model.{key}"
    for key in (
        "norm",
        "qk_norm",
        "embedding_norm",
        "activation",
        "positions",
        "linear_bias",
        "zero_init",
        "tie_embeddings",
    )
}
NOVELS = record.ROOT / "configs" / "novels.yaml"
SHARD_HEADER_BYTES = 1024
WARM_UP_STEPS = 3


def run_heed(options: argparse.Namespace, folder: Path, *words: object) -> dict[str, Any]:
    """What the command prints."""
    command = [options.train, *map(str, words), f"run.dir={folder / 'run'}", f"run.device={options.device}"]
    environment = {**os.environ, "HEED_CACHE": str(folder / "cache")}
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode != 0:
        sys.exit(done.stderr)
    return dict(json.loads(done.stdout))


def race_heed(options: argparse.Namespace, folder: Path, seed: int) -> tuple[float, float]:
    """The last validation loss, and the steps' seconds."""
    own = [*options.set, f"run.seed={seed}", "train.log_every=1", "predict.tokens=0", "--overwrite"]
    run_heed(options, folder, options.config, *options.both, *own)
    lines = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    losses = [line["loss"] for line in lines if line["split"] == "validation"]
    return losses[-1], sum(line.get("step_ms", 0) for line in lines) / 1000


def cached_tokens(folder: Path, data: dict[str, Any]) -> Tensor:
    """The ids that heed's tokenizer gave."""
    shards = list(folder.glob("cache/*"))
    if len(shards) != 1 or data["validation_tokens"] == 0 or data["test_tokens"] > 0:
        sys.exit(
            "the race needs one data.path, a tokenizer.json, a share in data.validation and no data.test"
        )
    size = (shards[0].stat().st_size - SHARD_HEADER_BYTES) // data["tokens"]
    return torch.from_numpy(np.fromfile(shards[0], f"<u{size}", offset=SHARD_HEADER_BYTES).astype(np.int64))


def race_twin(plan: dict[str, Any], tokens: Tensor, seed: int, steps: int) -> tuple[float, float]:
    """As race_heed."""
    config, device = plan["config"], tokens.device
    context, batch = config["data"]["context"], config["train"]["batch"]
    windows = tokens[: plan["data"]["train_tokens"]].unfold(0, context + 1, context)
    held_out = tokens[plan["data"]["train_tokens"] :]
    dtype = torch.bfloat16 if tokens.is_cuda else torch.float32
    torch.manual_seed(seed)
    with device:
        weights = modern.starting_weights(config["model"], plan["data"]["vocabulary"])
        order = torch.cat([torch.randperm(len(windows)) for _ in range(steps * batch // len(windows) + 1)])
    trainer = modern.Trainer(weights, config, dtype, compiled=tokens.is_cuda)
    order[0].item()  # which waits for the device
    began = time.perf_counter()
    for step, chosen in enumerate(order.split(batch)[:steps], 1):
        trainer.step(windows[chosen], step, steps)
    order[0].item()
    seconds = time.perf_counter() - began
    # heed scores every held-out token but the first, so the last window may be short.
    parts = [held_out[None, at : at + context + 1] for at in range(0, len(held_out) - 1, context)]
    with torch.no_grad():
        total = sum(
            modern.mean_loss(weights, part, config["model"], dtype).item() * (part.numel() - 1)
            for part in parts
        )
    return total / (len(held_out) - 1), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", type=Path, default=NOVELS)
    parser.add_argument(
        "--twin", type=Path, help="the twin's config; novels-plain.yaml for novels.yaml, and else heed's"
    )
    parser.add_argument("--both", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for both")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for heed alone")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--cpu", dest="device", action="store_const", const="cpu", default="cuda")
    parser.add_argument(
        "--train", type=Path, default=record.ROOT / "build" / "bin" / "train", help="heed's trainer"
    )
    options = parser.parse_args()
    if not options.train.is_file():
        parser.error(f"{options.train} does not exist; build it, or name it with --train")
    print("{device}, PyTorch {torch}, {date}".format_map(record.describe(options.device)))
    with tempfile.TemporaryDirectory() as name, sdpa_kernel(twin.FASTEST_FIRST, set_priority=True):
        folder = Path(name)
        plain = (
            NOVELS.with_name("novels-plain.yaml") if options.config.resolve() == NOVELS else options.config
        )
        plan = run_heed(options, folder, "check", options.twin or plain, *options.both)
        config = plan["config"]
        if changed := sorted(OF_THE_RECIPE - set(plan["recipe"])):
            sys.exit(f"the twin needs recipe: modern, and its values of {', '.join(changed)}")
        if config["model"]["dropout"] or config["optimizer"]["ema"]:
            sys.exit("the twin has neither dropout nor averaged weights; give them to heed alone with --set")
        tokens = cached_tokens(folder, plan["data"]).to(options.device)
        race_twin(plan, tokens, 0, WARM_UP_STEPS)  # which compiles it
        print("\n| trainer | seed | validation loss | seconds |\n|---|---|---|---|")
        for seed in options.seeds:
            print(
                "| heed | {} | {:.4f} | {:.1f} |".format(seed, *race_heed(options, folder, seed)), flush=True
            )
            print(
                "| PyTorch | {} | {:.4f} | {:.1f} |".format(
                    seed, *race_twin(plan, tokens, seed, plan["steps"])
                ),
                flush=True,
            )


if __name__ == "__main__":
    main()
