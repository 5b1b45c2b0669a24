"""Times heed's training step beside PyTorch's, on the same model: python3 -m bench.step [--cpu]"""

import array
import contextlib
import functools
import json
import math
import os
import random
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from bench import record, tables, timing, twin
from bench.lora import Lora, write_checkpoint
from bench.twin import Forecast, Setting
from bench.workers import Job, Result, problem, usable_cores


@dataclass(frozen=True)
class Case:
    description: str
    config: str
    setting: Setting
    steps: int  # of heed's run
    device: str = "cuda"
    peers: tuple[str, ...] = ("compiled", "eager")
    precision: str = "bf16"  # heed's, on a GPU
    keys: dict[str, Any] = field(default_factory=dict)  # further ones for heed
    pairs: float = 1  # the share of the layers' causal pairs of tokens that softmax attention visits
    fills_gpu: bool = False  # then one contender runs at a time, and heed's run is cut short

    def needed_work(self) -> dict[str, tuple[float, float]]:
        """Operations at bf16's rate, and bytes: a product's input is written once and read twice."""
        s, forecast = self.setting, self.setting.forecast
        if own := s.lora:  # A frozen matrix is in two products, and with recomputing in a third.
            columns = 2 * own.head_size * (s.heads + own.kv_heads) + 3 * own.mlp_width
            attention = (7 + 2 * own.recompute) * s.heads * own.head_size * s.context
            in_layer = (4 + 2 * own.recompute) * s.width * columns + attention
            return {"ms": (s.batch * s.context * (s.layers * in_layer + 4 * s.width * s.vocabulary), 0)}
        kv_heads, mlp_width = s.qwen or (s.heads, forecast.mlp_width if forecast else 4 * s.width)
        length = (s.context - forecast.patch) // forecast.stride + 2 if forecast else s.context
        tokens = s.batch * length * (forecast.series if forecast else 1)
        head_size = self.keys.get("model.head_size", s.width // s.heads)
        columns = 2 * head_size * (s.heads + kv_heads) + (3 if s.qwen else 2) * mlp_width
        in_blocks, in_head = (
            s.layers * s.width * columns,
            s.width * (forecast.horizon if forecast else s.vocabulary),
        )
        attention = 7 * s.layers * s.heads * head_size * length * (2 if forecast else self.pairs)
        operations = tokens * ((3 if self.precision == "fp8" else 6) * in_blocks + 6 * in_head + attention)
        inputs = (
            tokens * s.layers * (3 * s.width + mlp_width) * {"fp8": 1, "bf16": 2, "tf32": 4}[self.precision]
        )
        return {"ms": (operations, 3 * inputs + ADAMW_BYTES * (in_blocks + in_head))}


CASES = {
    "t1": Case(
        "GPT-2 124M, 32 × 1024 tokens",
        "gpt2.yaml",
        Setting(layers=12, width=768, heads=12, vocabulary=50304, batch=32, context=1024),
        steps=25,
        peers=("compiled",),
    ),
    "t2": Case(
        "6 layers, width 384, dropout 0.2, 64 × 256 tokens",
        "shakespeare.yaml",
        Setting(layers=6, width=384, heads=6, vocabulary=65, batch=64, context=256, dropout=0.2),
        steps=100,
    ),
    "t3": Case(
        "patch forecaster in tf32, 128 × 7 series, 336 → 96 rows",
        "etth1.yaml",
        Setting(
            3,
            16,
            4,
            vocabulary=0,
            batch=128,
            context=336,
            dropout=0.3,
            forecast=Forecast(series=7, horizon=96, patch=16, stride=8, mlp_width=128),
        ),
        steps=200,
        precision="tf32",
    ),
    "t4": Case(
        "the shape of Qwen2.5-0.5B, 16 × 1024 tokens",
        "qwen2.5-0.5b.yaml",
        Setting(24, 896, 14, vocabulary=151936, batch=16, context=1024, linear_bias=False, qwen=(2, 4864)),
        steps=20,
        peers=("compiled",),
    ),
    "t5": Case(
        "LoRA of rank 16 on Qwen3-0.6B's shape, 4 × 2048 tokens",
        "finetune.yaml",
        Setting(
            28,
            1024,
            16,
            151936,
            batch=4,
            context=2048,
            linear_bias=False,
            lora=Lora(16, 8, 128, 3072, tie_embeddings=True, recompute=False),
        ),
        steps=20,
        peers=("compiled",),
    ),
    "t6": Case(
        "the same on Qwen3-8B's shape, recomputing",
        "finetune.yaml",
        Setting(
            36,
            4096,
            32,
            151936,
            batch=4,
            context=2048,
            linear_bias=False,
            lora=Lora(16, 8, 128, 12288, tie_embeddings=False, recompute=True),
        ),
        steps=10,
        peers=("compiled",),
        keys={"run.memory": "22GiB"},
    ),
    "small": Case(
        "4 layers, width 128, 12 × 64 tokens",
        "shakespeare-cpu.yaml",
        Setting(layers=4, width=128, heads=4, vocabulary=65, batch=12, context=64, linear_bias=False),
        steps=100,
        device="cpu",
    ),
}
CASES |= {
    f"{name}-fp8": replace(CASES[name], description=f"{name} with heed in fp8", precision="fp8")
    for name in ("t1", "t4")
}
# These come last, when the other cases' processes have left the GPU.
CASES |= {
    "t7": Case(
        "the shape of Llama 3.2 3B, 4 × 2048 tokens",
        "qwen2.5-0.5b.yaml",
        Setting(
            28,
            3072,
            24,
            128256,
            batch=4,
            context=2048,
            linear_bias=False,
            qwen=(8, 8192),
            qkv_bias=False,
            compiles_blocks=True,
        ),
        steps=12,
        peers=("compiled",),
        fills_gpu=True,
    ),
    **{
        name: Case(
            f"GPT-2 124M's shape with delta and windowed layers, {2**20 // context} × {context} tokens",
            "long-context.yaml",
            Setting(
                layers=12, width=768, heads=12, vocabulary=50304, batch=2**20 // context, context=context
            ),
            steps=4,
            peers=(),
            keys={"run.memory": "76GiB"},
            pairs=2 * 1024 / context / 4,  # Every fourth layer has a window of 1,024.
            fills_gpu=True,
        )
        for name, context in (("long1", 8192), ("long2", 2**20))
    },
    "long3": Case(
        "the shape of Qwen3-0.6B, 1 × 131072 tokens",
        "qwen2.5-0.5b.yaml",
        Setting(
            28, 1024, 16, 151936, batch=1, context=2**17, linear_bias=False, qwen=(8, 3072), qkv_bias=False
        ),
        steps=2,
        peers=(),
        keys={"model.head_size": 128, "model.qk_norm": True, "run.memory": "76GiB"},
        fills_gpu=True,
    ),
}
WARM_UP_STEPS = 5  # or half of a shorter run
ADAMW_BYTES = 28  # of a parameter: it reads four numbers and writes three


def check_losses(losses: list[float], setting: Setting) -> Result | None:
    """Random data cannot be predicted, so every loss must be near that of a blind guess."""
    blind = 1.0 if setting.forecast else math.log(setting.vocabulary)
    for loss in losses:
        if not blind - 0.2 < loss < blind + 1:
            return problem("wrong", f"a loss of {loss} on random data, where {blind:.2f} is expected")
    return None


def write_random_shard(path: Path, count: int, vocabulary: int) -> None:
    header = struct.pack("<3i", 20240801, 7, count).ljust(1024, b"\0")
    path.write_bytes(
        header + array.array("I", random.Random(0).choices(range(vocabulary), k=count)).tobytes()
    )


def text_keys(case: Case, folder: str) -> dict[str, object]:
    setting, shard = case.setting, Path(folder, "tokens.bin")
    write_random_shard(shard, case.steps * setting.batch * setting.context + 1, setting.vocabulary)
    return {
        "data.path": str(shard),
        "data.tokenizer": "bytes",
        "data.vocabulary": setting.vocabulary,
        "data.validation": 0,
        "predict.tokens": 0,
    }


def table_keys(forecast: Forecast, folder: str) -> dict[str, object]:
    table, noise = Path(folder, "noise.csv"), random.Random(0)
    rows = (",".join(f"{noise.gauss(0, 1):.4f}" for _ in range(forecast.series)) for _ in range(50_000))
    table.write_text("\n".join(rows))
    return {
        "data.path": str(table),
        "data.split": [1, 0, 0],
        "data.horizon": forecast.horizon,
        "model.linear_path": False,
        **{f"model.{key}": getattr(forecast, key) for key in ("patch", "stride", "mlp_width")},
    }


def logged_steps(run: Path) -> list[dict[str, Any]]:
    log = run / "metrics.jsonl"
    whole_lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [line for line in map(json.loads, whole_lines) if line["split"] == "train"]


def run_trainer(command: list[str], run: Path, enough_steps: float, seconds: float) -> Result | None:
    """Runs until it ends or has logged enough steps, and returns what went wrong."""
    deadline, environment = time.monotonic() + seconds, {**os.environ, "HEED_THREADS": str(usable_cores())}
    with subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        env=environment,
    ) as trainer:
        try:
            while len(logged_steps(run)) < enough_steps:
                if time.monotonic() > deadline:
                    return problem("failed", "out of time")
                with contextlib.suppress(subprocess.TimeoutExpired):
                    errors = trainer.communicate(timeout=0.5)[1]
                    if trainer.returncode == 0:
                        break
                    print(errors[-2000:], file=sys.stderr)
                    return problem(
                        "failed", f"status {trainer.returncode}: " + " ".join(errors.splitlines()[-2:])
                    )
        finally:
            trainer.kill()
    return None


def time_heed(case: Case, device: str, train: Path, overrides: list[str], patience: float) -> Result:
    setting = case.setting
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        keys = {
            "run.dir": str(run),
            "run.device": device,
            "run.precision": "fp32" if device == "cpu" else case.precision,
            **(table_keys(setting.forecast, folder) if setting.forecast else text_keys(case, folder)),
            "data.context": setting.context,
            **{
                f"model.{key}": getattr(setting, key)
                for key in ("layers", "width", "heads", "dropout", "linear_bias")
            },
            "train.batch": setting.batch,
            "train.steps": case.steps,
            "train.log_every": 1,
        }
        if setting.lora:
            base = Path(folder, "base")
            write_checkpoint(
                base, setting.layers, setting.width, setting.heads, setting.vocabulary, setting.lora
            )
            keys |= {
                "model.from": str(base),
                "model.lora": setting.lora.rank,
                "model.recompute": setting.lora.recompute,
            }
        if setting.qwen:
            kv_heads, mlp_width = setting.qwen
            keys |= {
                "model.kv_heads": kv_heads,
                "model.mlp_width": mlp_width,
                "model.qkv_bias": setting.qkv_bias,
            }
        if case.fills_gpu:  # Saving the run could take far longer than its steps.
            keys["train.steps"] = 2 * case.steps
        keys |= case.keys
        chosen = {override.partition("=")[0] for override in overrides}
        arguments = [f"{key}={json.dumps(value)}" for key, value in keys.items() if key not in chosen]
        command = [str(record.ROOT / "configs" / case.config), *arguments, *overrides]
        # The trainer is stopped before this process is.
        failure = run_trainer(
            [str(train), *command], run, case.steps if case.fills_gpu else math.inf, 0.9 * patience
        )
        if failure:
            return failure
        steps = logged_steps(run)
        if case.fills_gpu:
            plan = json.loads(
                subprocess.run([train, "check", *command], capture_output=True, check=True).stdout
            )
            facts = {"peak_bytes": plan["memory_bytes"]}
            facts |= {key: plan[key] for key in ("parameters", "micro_batch", "recompute", "pieces")}
        else:
            summary = json.loads((run / "summary.json").read_text())
            facts = {"peak_bytes": summary["peak_memory_bytes"], "parameters": summary["parameters"]}
    return check_losses([step["loss"] for step in steps], setting) or {
        "status": "ok",
        "ms": statistics.median(step["step_ms"] for step in steps[min(WARM_UP_STEPS, len(steps) // 2) :]),
        **facts,
        "first_loss": steps[0]["loss"],
    }


@functools.cache
def warm_twin(setting: Setting, device: str, peer: str) -> tuple[timing.Work, Result]:
    timing.enter(device)
    torch.set_num_threads(usable_cores())
    torch.manual_seed(0)
    step, parameters = twin.training_step(setting, device, compiled=peer == "compiled")
    losses = [step().item() for _ in range(WARM_UP_STEPS)]
    timing.release(device)
    return step, {"parameters": parameters, "first_loss": losses[0]}


def warm_up(case: Case, device: str, peer: str) -> None:
    warm_twin(case.setting, device, peer)


def time_twin(case: Case, device: str, peer: str) -> Result:
    step, facts = warm_twin(case.setting, device, peer)
    result = check_losses([facts["first_loss"]], case.setting) or {
        "status": "ok",
        "peak_bytes": timing.peak_bytes(step, device),
        "ms": timing.best_ms(step, device, replay_below_ms=math.inf, least_calls=case.steps // 10),
        **facts,
    }
    timing.release(device)
    return result


def main() -> int:
    parser = record.argument_parser(__doc__, CASES, ("compiled", "eager"))
    parser.add_argument(
        "--train", type=Path, default=record.ROOT / "build" / "bin" / "train", help="heed's trainer"
    )
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for heed alone")
    options = parser.parse_args()
    if not options.train.is_file():
        parser.error(f"{options.train} does not exist; build it, or name it with --train")
    device = options.device
    names = options.cases or [name for name, case in CASES.items() if case.device == device]

    jobs = []
    cases: dict[str, dict[str, Any]] = {}
    for name in names:
        case = CASES[name]
        cases[name] = {"description": case.description}
        if device == "cuda":
            cases[name]["floor"] = record.floor(case.needed_work(), options)
        run_heed = functools.partial(
            time_heed, case, device, options.train.resolve(), options.set, options.patience
        )
        jobs.append(Job(name, "heed", "heed", run_heed))
        for peer in case.peers if options.peers is None else options.peers:
            measure = functools.partial(time_twin, case, device, peer)
            warm = None if case.fills_gpu else functools.partial(warm_up, case, device, peer)
            jobs.append(Job(name, peer, f"{case.setting} {peer}", measure, warm))  # one twin for fp8 and bf16
    results = record.measure("step", cases, jobs, options)
    print(tables.step(tables.rows_of(results)))
    return record.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
