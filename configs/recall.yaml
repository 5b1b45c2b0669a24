# Associative recall, from examples that heed makes itself. docs/recall.md compares the kinds of attention on it.
task: recall
data: {pairs: [4, 8, 16, 32, 64], vocabulary: 1024}
model:
  layers: 2
  width: 64
  heads: 2
  norm: rms
  qk_norm: true
  positions: none
  attention: {kind: delta, timescale: [100, 1000]}
optimizer: {name: muon, lr: 0.01, rates: {embedding: 0.3, vector: 0.3}, weight_decay: 0.1, warmup: 150}
train: {steps: 3000, batch: 128, validate_every: 500}
