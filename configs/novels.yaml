# The books of novels-plain.yaml, with what reached its loss soonest. docs/recipe.md says what each change bought.
extends: novels-plain.yaml
run: {precision: fp8}
model:
  mlp_width: 1536
  tie_embeddings: true
  zero_init: false
  attention:
    - {kind: flash, rotary: 0.5, window: 128}
    - {kind: flash, rotary: 0.5, window: 256}
    - {kind: flash, rotary: 0.5}
optimizer: {momentum: 0.9, betas: [0.9, 0.99], warmup: 30, rates: {embedding: 0.6, output: 0.6}}
train: {batch: 24, total_tokens: 21_135_360}  # 860 steps
