"""The trainer beside transformers and tokenizers: on tiny random models, and on real ones in datasets/."""

import csv
import json
import os
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

tokenizers = pytest.importorskip("tokenizers")
transformers = pytest.importorskip("transformers")

ROOT = Path(__file__).resolve().parents[2]
TRAIN = Path(os.environ.get("HEED_TRAIN", ROOT / "build" / "bin" / "train"))
SHAKESPEARE = ROOT / "datasets" / "tinyshakespeare.txt"
pytestmark = pytest.mark.skipif(not TRAIN.is_file(), reason="the trainer is not built; HEED_TRAIN names it")

SAMPLES = [
    "She'd say it's 12345 miles, but THEY'LL walk.\n",
    "def f(x):\n\treturn x[0] ** 2  # squared\r\n\r\n",
    "👩‍👩‍👧 🇫🇷 ❤️👍🏽",
    "今天天气很好，我们去公园。\n",
    "   \n \n\t\u00a0\u2003\u180e\u3000\x85\x1c\x0b ",
    "cafe\u0301 ﬁn ½ ٣٤ \u212b \u1112\u1161\u11ab",
    "<|endoftext|>",
    "<|im_start|><|im",
    " ",
]
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def mixed_text(parts):
    draw = random.Random(0)
    return "".join(draw.choice(SAMPLES)[draw.choice([0, 0, 3]) :] for _ in range(parts))


class Folder:
    """Runs the trainer in a folder of its own."""

    def __init__(self, path, device="cpu"):
        self.path, self.device = path, device
        (path / "base.yaml").write_text("run: {dir: run, precision: fp32}\npredict: {tokens: 0}\n")

    def __call__(self, *words, device=True):
        arguments = [TRAIN, *map(str, words), *([f"device={self.device}"] if device else [])]
        environment = {**os.environ, "HEED_CACHE": str(self.path / "cache")}
        done = subprocess.run(arguments, cwd=self.path, env=environment, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode()

    def ids(self, tokenizer_file, text, name="text.txt"):
        (self.path / name).write_bytes(text.encode())
        self("check", "base.yaml", f"path={name}", f"tokenizer={tokenizer_file}", "context=1", "validation=0")
        (shard,) = (self.path / "cache").iterdir()
        ids = np.fromfile(shard, "<u2", offset=1024).tolist()
        shard.unlink()
        return ids

    def shard(self, name, ids):
        header = np.array([20240520, 1, len(ids)] + [0] * 253, "<i4")
        (self.path / name).write_bytes(header.tobytes() + np.array(ids, "<u2").tobytes())
        return f"path={name}"


def trained_tokenizer(style):
    steps = tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=style == "llama"))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    words = [steps.Split(tokenizers.Regex(LLAMA3_WORDS), "isolated"), steps.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer = {
        "gpt2": steps.ByteLevel(False),
        "spaced": steps.Sequence([steps.Digits(individual_digits=True), steps.ByteLevel(True)]),
    }.get(style, steps.Sequence(words))
    if style in ("qwen2", "spaced"):
        tokenizer.normalizer = (
            tokenizers.normalizers.NFC() if style == "qwen2" else tokenizers.normalizers.NFKC()
        )
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|endoftext|>", "<|im_start|>"],
        initial_alphabet=steps.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([mixed_text(300)], trainer)
    tokenizer.add_tokens(["<|im", "s 123"])
    if style == "llama":
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
        )
    return tokenizer


@pytest.mark.parametrize("style", ["gpt2", "llama", "qwen2", "spaced"])
def test_token_ids(tmp_path, style):
    train, tokenizer = Folder(tmp_path), trained_tokenizer(style)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    text = mixed_text(12_000)  # long enough to be cut
    assert train.ids("tokenizer.json", text) == tokenizer.encode(text).ids
    lines = "".join(json.dumps({"text": sample}) + "\n" for sample in SAMPLES)
    start, expected = tokenizer.encode("").ids, []
    for ids in (tokenizer.encode(sample, add_special_tokens=False).ids for sample in SAMPLES):
        # A record that spells its own start or end gets no second one.
        expected += (start if ids[:1] != start else []) + ids + ([0] if ids[-1] != 0 else [])
    assert train.ids("tokenizer.json", lines, "lines.jsonl") == expected


def sentencepiece_tokenizer(scheme, split=False):
    """With byte fallback. The scheme `normalizer` is that of Llama 2's files."""
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(byte_fallback=True, unk_token="<unk>", fuse_unk=True)
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(split=scheme != "never")
    special = ["<unk>", "<s>", "</s>", "<|endoftext|>"]
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=special + bytes_, limit_alphabet=40, show_progress=False
    )
    tokenizer.train_from_iterator([mixed_text(300)], trainer)
    file = json.loads(tokenizer.to_str())
    file["added_tokens"] = file["added_tokens"][: len(special)]
    file["pre_tokenizer"] |= {"prepend_scheme": scheme, "split": split}
    if scheme == "normalizer":
        steps = [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ]
        file |= {"pre_tokenizer": None, "normalizer": {"type": "Sequence", "normalizers": steps}}
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(file))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


@pytest.mark.parametrize(
    ("scheme", "split"),
    [("normalizer", False), ("first", False), ("always", False), ("always", True), ("never", False)],
)
def test_token_ids_with_metaspace_and_byte_fallback(tmp_path, scheme, split):
    train, tokenizer = Folder(tmp_path), sentencepiece_tokenizer(scheme, split)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    for text in (mixed_text(12_000), " a  b▁c ", "<|endoftext|>She said", "She</s> said</s>she"):
        assert train.ids("tokenizer.json", text) == tokenizer.encode(text).ids


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model.eval()


def losses_of(model, ids, context):
    """Of every token but the first, in consecutive windows."""
    ids = torch.tensor(ids)
    parts = []
    for start in range(0, len(ids) - 1, context):
        window = ids[start : start + context + 1]
        logits = model(window[None, :-1]).logits[0]
        parts.append(functional.cross_entropy(logits, window[1:], reduction="none"))
    return torch.cat(parts)


def loss_of(model, ids, context):
    return losses_of(model, ids, context).mean()


def compare(train, folder, text, tokens, context, lr):
    """Asserts that the loss, a continuation, ten steps and the export agree, and prints how closely."""
    model, tokenizer = loaded(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    ids = tokenizer.encode(text).ids[:tokens]
    # With one window's worth of tokens, every example is the same.
    example = ids[:33]
    start = [
        "base.yaml",
        f"from={folder}",
        train.shard("example.bin", example),
        "validation=0",
        "context=32",
        "batch=1",
    ]
    scored = [train.shard("scored.bin", ids), f"context={context}"]

    with torch.no_grad():
        each = losses_of(model, ids, context)
    expected = each.mean().item()
    loss = json.loads(train("eval", folder, "precision=fp32", *scored, "--output", "tokens.csv"))["loss"]
    assert loss == pytest.approx(expected, abs=1e-4)
    with (train.path / "tokens.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["id"]) for row in rows] == ids[1:]
    assert [-float(row["log_probability"]) for row in rows] == pytest.approx(each.tolist(), abs=1e-3)

    prompt = torch.tensor([tokenizer.encode("She said:").ids])
    continued = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=32, do_sample=False, eos_token_id=None
    )
    rest = tokenizer.decode(continued[0, prompt.shape[1] :].tolist(), skip_special_tokens=False)
    greedy = ["precision=fp32", "tokens=32", "temperature=0", "stop=false", f"context={context}"]
    written = train("predict", folder, "She said:", *greedy)
    assert written == f"She said:{rest}\n"

    train(*start, "steps=10", f"lr={lr}", "warmup=0", "schedule=constant", "log_every=1")
    losses = [
        json.loads(line)["loss"] for line in (train.path / "run/metrics.jsonl").read_text().splitlines()
    ]
    groups = [
        {"params": [p for p in model.parameters() if (p.dim() == 2) == is_matrix], "weight_decay": decay}
        for is_matrix, decay in ((False, 0), (True, 0.1))
    ]
    optimizer, theirs = torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.99), fused=True), []
    for _ in range(10):
        step_loss = loss_of(model, example, 32)
        step_loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        theirs.append(step_loss.item())
    assert losses == pytest.approx(theirs, abs=1e-3)
    assert losses[-1] < losses[0] - 0.5

    train("export", "run", "exported", device=False)
    assert (
        transformers.AutoConfig.from_pretrained(train.path / "exported").model_type == model.config.model_type
    )
    few = ids[:200]
    with torch.no_grad():
        exported = loss_of(loaded(train.path / "exported"), few, context).item()
    tuned = json.loads(train("eval", "run", train.shard("few.bin", few), f"context={context}"))["loss"]
    assert tuned == pytest.approx(exported, abs=1e-4)
    assert (train.path / "exported/tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
    apart = np.abs(np.subtract(losses, theirs)).max()
    print(f"\nloss {loss:.7f} against {expected:.7f}; after export {tuned:.7f} against {exported:.7f}")
    print(f"ten steps from {losses[0]:.3f} to {losses[-1]:.3f}, within {apart:.1e}")


SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 40,
    "max_position_embeddings": 64,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 48,
    "low_freq_factor": 1.0,
    "high_freq_factor": 5.0,
}
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}
HYBRID = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 12,
}
TINY = {
    "gpt2": (
        "gpt2",
        torch.float32,
        {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_inner": 40, "n_positions": 64},
    ),
    "unscaled": (
        "gpt2",
        torch.float32,
        {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64, "scale_attn_weights": False},
    ),
    "llama3": (
        "llama",
        torch.bfloat16,
        {**SHAPE, "head_dim": 16, "rope_parameters": LLAMA3_ROPE, "rms_norm_eps": 1e-2},
    ),
    "biased": ("llama", torch.float32, {**SHAPE, "attention_bias": True, "rope_parameters": LINEAR_ROPE}),
    "qwen2": (
        "qwen2",
        torch.float16,
        {
            **SHAPE,
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 5,
            "max_window_layers": 1,
        },
    ),
    "mistral": ("mistral", torch.float32, {**SHAPE, "sliding_window": 5, "head_dim": 6}),
    "qwen3": ("qwen3", torch.bfloat16, {**SHAPE, "head_dim": 16, "attention_bias": True}),
    "smollm3": ("smollm3", torch.float32, {**SHAPE, "no_rope_layer_interval": 2, "pad_token_id": None}),
    "qwen3_5": ("qwen3_5_text", torch.float32, {**SHAPE, **HYBRID}),
    "narrow_values": ("qwen3_5_text", torch.float32, {**SHAPE, **HYBRID, "linear_value_head_dim": 8}),
}


def save_tiny_model(name, folder):
    family, dtype, settings = TINY[name]
    tokenizer = trained_tokenizer(family)
    config = transformers.AutoConfig.for_model(
        family, vocab_size=416, bos_token_id=1, eos_token_id=0, **settings
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():  # so that biases and norms matter
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
        # It must say only what can be printed: tokens that are ASCII letters.
        unprintable = [
            i for i in range(416) if not (tokenizer.decode([i]).isascii() and tokenizer.decode([i]).isalpha())
        ]
        model.get_output_embeddings().weight[unprintable] *= 0.01
    model.to(dtype).save_pretrained(folder, max_shard_size="30KB")
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


@pytest.mark.parametrize("name", TINY)
def test_tiny_models(tmp_path, device, name):
    save_tiny_model(name, tmp_path / "model")
    compare(Folder(tmp_path, device), tmp_path / "model", mixed_text(100), tokens=300, context=64, lr=3e-3)


def test_the_text_model_of_a_hybrid_that_also_reads_images(tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    text = {**SHAPE, **HYBRID, "vocab_size": 300}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "model")
    train, ids = Folder(tmp_path), torch.randint(300, (100,)).tolist()
    train(
        "base.yaml",
        "from=model",
        train.shard("ids.bin", ids),
        "validation=0",
        "context=32",
        "steps=1",
        "lr=0",
    )
    loss = json.loads(train("eval", "run", "path=ids.bin"))["loss"]
    assert loss == pytest.approx(loss_of(loaded(tmp_path / "model"), ids, 32).item(), abs=1e-4)


def test_a_hybrid_from_scratch_exports_as_check_foretells(tmp_path):
    train, ids = Folder(tmp_path), torch.randint(256, (100,)).tolist()
    settings = ["base.yaml", train.shard("ids.bin", ids), "validation=0", "context=32", "width=24", "heads=2"]
    settings += ["positions=rotary", "norm=rms", "activation=swiglu", "qk_norm=true", "layers=4", "steps=9"]
    settings += ["attention=[delta, {kind: flash, gate: true, rotary: 0.6}]", "lr=0.03", "warmup=0"]
    assert "linear_bias" in json.loads(train("check", *settings))["export"]
    assert json.loads(train("check", *settings, "linear_bias=false"))["export"] == "qwen3_5_text"
    train(*settings, "linear_bias=false")
    loss = json.loads(train("eval", "run", "path=ids.bin"))["loss"]
    train("export", "run", "exact", device=False)
    assert loss == pytest.approx(loss_of(loaded(tmp_path / "exact"), ids, 32).item(), abs=1e-4)
    train("export", "run", "short", "precision=bf16", device=False)
    exact, short = (loaded(tmp_path / name).state_dict() for name in ("exact", "short"))
    assert all(torch.equal(short[name], x.bfloat16().float()) for name, x in exact.items())
    train("export", "run", "spelt", "run.precision=FP32", device=False)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("exact", "spelt")}) == 1


AS_QWEN2 = ["positions=rotary", "norm=rms", "activation=swiglu", "attention.window=4"]


@pytest.mark.parametrize(
    ("kind", "settings"), [("bytes", []), ("chars", []), ("chars", AS_QWEN2), ("bytes", ["activation=relu2"])]
)
def test_a_model_from_scratch_exports_with_its_tokenizer(tmp_path, kind, settings):
    train, text = Folder(tmp_path), "She'd say  it's\n今天 👍." * 9
    (tmp_path / "text.txt").write_text(text, encoding="utf-8")
    train(
        "base.yaml",
        "path=text.txt",
        f"tokenizer={kind}",
        "context=16",
        "width=16",
        "layers=1",
        "steps=9",
        "lr=0.1",
        "linear_bias=false",
        *settings,
    )
    train("export", "run", "exported", device=False)
    loader = transformers.PreTrainedTokenizerFast if settings == AS_QWEN2 else transformers.AutoTokenizer
    tokenizer = loader.from_pretrained(tmp_path / "exported")
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    loss = json.loads(train("eval", "run", "path=text.txt"))["loss"]
    assert loss == pytest.approx(loss_of(loaded(tmp_path / "exported"), ids, 16).item(), abs=1e-4)
    assert json.loads(train("eval", "exported", "path=text.txt"))["loss"] == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize(("separator", "ends"), [("null", 0), ("<|im_start|>", [0, 1])])
def test_an_export_names_its_end_tokens(tmp_path, separator, ends):
    train, tokenizer, text = Folder(tmp_path), trained_tokenizer("gpt2"), mixed_text(50)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text.txt").write_bytes(text.encode())
    settings = ["path=text.txt", "tokenizer=tokenizer.json", "context=8", "width=16", "layers=1", "steps=1"]
    train("base.yaml", *settings, f"separator={separator}")
    train("export", "run", "exported", device=False)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "exported").eos_token_id == ends
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    assert exported.eos_token_id == np.max(ends)
    assert exported.encode(text) == tokenizer.encode(text).ids


@pytest.fixture(params=["gpt2", "SmolLM2-135M-Instruct"])
def published(request):
    folder = ROOT / "datasets" / request.param
    if not (folder.is_dir() and SHAKESPEARE.is_file()):
        pytest.skip(f"datasets/ lacks {request.param} or {SHAKESPEARE.name}")
    return folder


def test_published_token_ids(tmp_path, published):
    train, file = Folder(tmp_path), published / "tokenizer.json"
    for text in (mixed_text(12_000), SHAKESPEARE.read_text()):
        ids = train.ids(file, text)
        assert ids == tokenizers.Tokenizer.from_file(str(file)).encode(text).ids
    if published.name == "gpt2":
        assert (len(ids), ids[:4]) == (338_025, [5962, 22307, 25, 198])


def test_published_models(tmp_path, device, published):
    compare(
        Folder(tmp_path, device),
        published,
        SHAKESPEARE.read_text()[:20_000],
        tokens=4097,
        context=1024,
        lr=2e-5,
    )
