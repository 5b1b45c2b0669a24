# A model small enough to train thirty times on a laptop: docs/study.md compares kinds of attention with it.
task: language
data:
  path: ../datasets/tinyshakespeare.txt
  download: >-
    curl -fL --create-dirs -o {here}/../datasets/tinyshakespeare.txt
    https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  validation: 0.02
  context: 64
model: {layers: 2, width: 64, heads: 2, positions: rotary}
optimizer: {warmup: 30}
train: {steps: 400, batch: 8, validate_every: 50, checkpoint_every: 50}
