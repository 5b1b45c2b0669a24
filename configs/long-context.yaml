# GPT-2 124M's shape at a context of a million tokens, on one 80 GB GPU. See docs/long-context.md.
extends: gpt2.yaml
data: {context: 1048576}
model:
  positions: rotary
  attention:
    - {kind: delta, timescale: [100, 100000]}
    - {kind: delta, timescale: [100, 100000]}
    - {kind: delta, timescale: [100, 100000]}
    - {kind: flash, window: 1024}
optimizer: {warmup: 40}
train: {steps: 380, batch: 1, validate_every: 190, checkpoint_every: 95}
