# Learns the median of nine numbers, in a few seconds.
task: median
data: {numbers: 9}
model: {layers: 2, width: 32, heads: 2, positions: none}
optimizer: {lr: 0.003, warmup: 10}
train: {steps: 400, batch: 32, validate_every: 100, log_every: 100}
