# Learns this example's own source, in a few seconds.
task: language
data: {path: lion.cpp, context: 32}
model: {layers: 2, width: 32, heads: 2}
optimizer: {name: lion, momentum: 0.98, lr: 0.003, warmup: 10}
train: {steps: 100, validate_every: 25, log_every: 25}
predict: {tokens: 64}
