run: {dir: run, device: cpu}
data: {path: [a.txt, b.json, more], tokenizer: chars, context: 8, validation: 0.2}
model: {layers: 1, width: 4, heads: 1, mlp_width: 4}
optimizer: {lr: 0.03, warmup: 2}
train: {epochs: 2, batch: 8, validate_every: 4, log_every: 1}
predict: {tokens: 4}
