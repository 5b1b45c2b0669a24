"""The trainer's modern recipe beside the plain PyTorch version in bench/."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch

if torch.__version__ < "2.6":
    pytest.skip("the benchmarks need PyTorch 2.6", allow_module_level=True)

from bench import modern, race

safetensors = pytest.importorskip("safetensors.torch")

TRAIN = Path(os.environ.get("HEED_TRAIN", Path(__file__).resolve().parents[2] / "build" / "bin" / "train"))
pytestmark = pytest.mark.skipif(not TRAIN.is_file(), reason="the trainer is not built; HEED_TRAIN names it")

CONFIG = """
recipe: modern
run: {dir: run, precision: fp32}
data: {path: text.txt, context: 96, validation: null}
model: {layers: 2, width: 32}
train: {steps: 10, batch: 2, log_every: 1}
predict: {tokens: 0}
"""


def train(folder, *words):
    done = subprocess.run([TRAIN, *words], cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "overrides",
    [
        "",
        "kv_heads=2 activation=swiglu weight_decay=0.3 momentum=0.8 rates.matrix=0.5 warmup=2 clip=0.1"
        " epsilon=1e-6",
    ],
)
def test_ten_muon_steps_follow_pytorch(tmp_path, device, overrides):
    text = bytes(
        random.Random(0).choices(b"abcdefghijklmnopqrstuvwxyz ", k=97)
    )  # so each example is all of it
    (tmp_path / "text.txt").write_bytes(text)
    (tmp_path / "my.yaml").write_text(CONFIG)
    words = ["my.yaml", f"device={device}", *overrides.split()]
    config = train(tmp_path, "check", *words)["config"]
    train(tmp_path, *words, "lr=0", "steps=1", "dir=start")
    train(tmp_path, *words)
    start, trained = (
        safetensors.load_file(tmp_path / run / "last/model.safetensors") for run in ("start", "run")
    )
    logged = [json.loads(line)["loss"] for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]

    trainer = modern.Trainer({name: weight.clone() for name, weight in start.items()}, config, torch.float32)
    losses = [trainer.step(torch.tensor([list(text)]), step, 10).item() for step in range(1, 11)]
    assert losses == pytest.approx(logged, abs=1e-4)
    for name, weight in trainer.weights.items():
        assert (trained[name] - weight).norm() < 1e-3 * (weight - start[name]).norm(), name
    for name, weight in modern.starting_weights(config["model"], 256).items():
        torch.testing.assert_close(torch.std_mean(weight), torch.std_mean(start[name]), rtol=0.1, atol=0.005)


def test_both_sides_of_the_race_learn_alike(tmp_path, monkeypatch, capsys):
    tokenizers = pytest.importorskip("tokenizers")
    text = " ".join(random.Random(0).choices(["heron", "river", "slow", "waits", "fish"], k=4000))
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([text], 300, show_progress=False)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text.txt").write_text(text)
    (tmp_path / "my.yaml").write_text(CONFIG)
    monkeypatch.chdir(tmp_path)
    words = ["race", "my.yaml", "--cpu", "--train", str(TRAIN), "--seeds", "3"]
    both = ["--both", "tokenizer=tokenizer.json", "validation=0.2", "steps=60"]
    monkeypatch.setattr(sys, "argv", words + both)
    race.main()
    losses = [float(line.split("|")[3]) for line in capsys.readouterr().out.splitlines()[-2:]]
    assert losses == pytest.approx([1.609] * 2, abs=0.1)  # the entropy of five words
    monkeypatch.setattr(sys, "argv", [*words, *both, "norm=layer"])
    with pytest.raises(SystemExit, match=r"model\.norm"):
        race.main()
