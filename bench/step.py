"""Times heed's training step beside PyTorch's, on the same model: python3 -m bench.step [--cpu]"""

import array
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
from dataclasses import dataclass, replace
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
        columns = 2 * s.width * (s.heads + kv_heads) // s.heads + (3 if s.qwen else 2) * mlp_width
        in_blocks, in_head = (
            s.layers * s.width * columns,
            s.width * (forecast.horizon if forecast else s.vocabulary),
        )
        attention = 7 * s.layers * s.width * length * (2 if forecast else 1)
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
WARM_UP_STEPS = 5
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
        chosen = {override.partition("=")[0] for override in overrides}
        arguments = [f"{key}={json.dumps(value)}" for key, value in keys.items() if key not in chosen]
        done = subprocess.run(
            [train, record.ROOT / "configs" / case.config, *arguments, *overrides],
            capture_output=True,
            text=True,
            errors="replace",
            env={**os.environ, "HEED_THREADS": str(usable_cores())},
            timeout=0.9 * patience,  # so that the trainer is stopped before this process is
            check=False,
        )
        if done.returncode != 0:
            print(done.stderr[-2000:], file=sys.stderr)
            return problem("failed", f"status {done.returncode}: " + " ".join(done.stderr.splitlines()[-2:]))
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        steps = [line for line in lines if line["split"] == "train"]
        summary = json.loads((run / "summary.json").read_text())
    return check_losses([step["loss"] for step in steps], setting) or {
        "status": "ok",
        "ms": statistics.median(step["step_ms"] for step in steps[WARM_UP_STEPS:]),
        "peak_bytes": summary["peak_memory_bytes"],
        "parameters": summary["parameters"],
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
            warm = functools.partial(warm_up, case, device, peer)
            jobs.append(Job(name, peer, f"{case.setting} {peer}", measure, warm))  # one twin for fp8 and bf16
    results = record.measure("step", cases, jobs, options)
    print(tables.step(tables.rows_of(results)))
    return record.exit_status(results)


if __name__ == "__main__":
    sys.exit(main())
