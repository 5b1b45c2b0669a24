"""TensorBoard's own readers return the numbers of metrics.jsonl."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

fresh = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
live = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")

TRAIN = Path(os.environ.get("HEED_TRAIN", Path(__file__).resolve().parents[2] / "build" / "bin" / "train"))
pytestmark = pytest.mark.skipif(not TRAIN.is_file(), reason="the trainer is not built; HEED_TRAIN names it")

CONFIG = """
run: {dir: run, device: cpu}
data: {path: [a.txt, é.txt], context: 8, test: 0.1}
model: {layers: 1, width: 8, heads: 2}
train: {steps: 140, batch: 2, validate_every: 40, checkpoint_every: 20, log_every: 7, keep: 9}
predict: {tokens: 0}
"""


def numbers_in(tag, value):
    if isinstance(value, dict):
        for name, member in value.items():
            yield from numbers_in(f"{tag}/{name}", member)
    elif isinstance(value, (int, float)):
        yield tag, float(np.float32(value))


def logged(run):
    scalars = {}
    for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        step, split = line.pop("step"), line.pop("split")
        for tag, number in numbers_in(split, line if split != "rewind" else {}):
            scalars.setdefault(tag, []).append((step, number))
    return scalars


def test_events_follow_the_log_through_a_resume_and_a_rewind(tmp_path):
    (tmp_path / "tiny.yaml").write_text(CONFIG, encoding="utf-8")
    for name in ("a.txt", "é.txt"):
        (tmp_path / name).write_text("the heron waits by a slow river. " * 20)
    run = tmp_path / "run"
    running = live.EventAccumulator(str(run) + "/", size_guidance={live.TENSORS: 0})

    def train(*words):
        subprocess.run([TRAIN, "tiny.yaml", *words], cwd=tmp_path, capture_output=True, check=True)

    def check():
        reader = fresh.EventAccumulator(str(run), purge_orphaned_data=False).Reload()
        read = {tag: [(e.step, e.value) for e in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}
        assert read == logged(run)
        assert all(len(dict(points)) == len(points) for points in read.values())
        followed = running.Reload().Tensors("train/loss")
        assert [(e.step, e.tensor_proto.float_val[0]) for e in followed] == read["train/loss"]
        return read

    train("run.tensorboard=true", "--stop-after", "50")
    assert check()["train/tokens_seen"][-1] == (49, 49 * 2 * 8)
    # As after a kill: the log and the events are ahead of the checkpoint, and the last event is torn.
    (run / "last" / "state.json").unlink()
    (events,) = run.glob("*tfevents*")
    with events.open("ab") as file:
        file.write(b"\x10\0\0")
    train("run.tensorboard=true")
    first = check()
    assert {"test/loss", "validation/sources/é.txt/loss", "train/seconds"} <= set(first)
    train("--rewind", "60", "lr=0.02", "--stop-after", "90")
    rewound = check()
    assert "test/loss" not in rewound
    assert rewound["train/loss"][-1][0] == 84
    assert rewound["train/loss"][-1] not in first["train/loss"]

    (run / "events.out.tfevents.1.mine").write_text("mine")
    train("--overwrite")
    assert [file.name for file in run.glob("*tfevents*") if file.stat().st_size] == [
        "events.out.tfevents.1.mine"
    ]
