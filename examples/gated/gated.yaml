# Learns this example's own source, in a few seconds.
task: language
data: {path: gated.cpp, context: 32}
model: {layers: 2, width: 32, heads: 2, attention: {kind: gated, gate_shift: 1}}
optimizer: {lr: 0.01, warmup: 10}
train: {steps: 100, validate_every: 25, log_every: 25}
predict: {tokens: 64}
