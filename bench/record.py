"""What the benchmarks share: their arguments, and the JSON file that grows with every result."""

import argparse
import datetime
import importlib.metadata
import json
import os
import platform
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from bench import tables, workers

ROOT = Path(__file__).resolve().parent.parent
LIMITS = ("HEED_MAX_ARCH", "HEED_MAX_SHARED_MEMORY")  # with which heed acts as on an older GPU


def argument_parser(about: str | None, cases: Iterable[str], peers: Iterable[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("--cases", nargs="+", choices=list(cases))
    parser.add_argument("--peers", nargs="*", choices=list(peers), help="give no name to time heed alone")
    parser.add_argument("--cpu", dest="device", action="store_const", const="cpu", default="cuda")
    parser.add_argument(
        "--patience", type=float, default=300, help="seconds for compiling, and for each timing"
    )
    parser.add_argument("--output", type=Path, help="the JSON file; by default a new one in bench/results/")
    parser.add_argument("--tflops", type=positive, default=721, help="for the floor; an H100's in bf16")
    parser.add_argument("--terabytes", type=positive, default=3.03, help="a second; a copy on an H100")
    return parser


def positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def positive_whole(text: str) -> int:
    positive(text)
    return int(text)


def floor(work: dict[str, tuple[float, float]], options: argparse.Namespace) -> dict[str, float]:
    """The least milliseconds for each pair of operations and bytes."""
    return {
        key: max(operations / options.tflops, traffic / options.terabytes) / 1e9
        for key, (operations, traffic) in work.items()
    }


def describe(device: str) -> dict[str, Any]:
    if device == "cpu":
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
        name = f"{workers.usable_cores()} cores of {models[0] if models else platform.machine()}"
    elif torch.cuda.is_available():
        name = torch.cuda.get_device_name()
    else:
        sys.exit("PyTorch finds no GPU; --cpu times the CPU")
    packages = sorted({peer.package for peer in tables.PEERS.values()} - {"torch"})
    versions = {
        each: found.version for each in packages for found in importlib.metadata.distributions(name=each)
    }
    limits = " ".join(f"{variable}={os.environ[variable]}" for variable in LIMITS if variable in os.environ)
    date = datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%dT%H%M%S")
    facts = {"device": name, "torch": str(torch.__version__), "versions": versions, "date": date}
    return facts | ({"limits": limits} if limits else {})


def measure(
    benchmark: str,
    cases: dict[str, dict[str, Any]],
    jobs: list[workers.Job],
    options: argparse.Namespace,
    at_once: int | None = None,
) -> dict[str, Any]:
    """Runs the jobs, those of `at_once` cases at a time, and files each result under its case."""
    record = {"benchmark": benchmark, **describe(options.device), "cases": cases}
    output = options.output or ROOT / "bench" / "results" / f"{record['date']}-{benchmark}.json"
    output.parent.mkdir(parents=True, exist_ok=True)
    names, size = list(cases), at_once or len(cases)
    for first in range(0, len(names), size):
        wave = [job for job in jobs if job.case in names[first : first + size]]
        for job, result in workers.run(wave, options.patience):
            print(job.case, job.contender, json.dumps(result), file=sys.stderr)
            cases[job.case].setdefault("results", {})[job.contender] = result
            output.write_text(json.dumps(record, indent=1) + "\n")
    return record


def exit_status(record: dict[str, Any]) -> int:
    """A peer's trouble is only reported. heed's fails the benchmark."""
    return int(any(case["results"]["heed"]["status"] != "ok" for case in record["cases"].values()))
