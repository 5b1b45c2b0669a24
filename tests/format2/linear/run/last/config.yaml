task: recall
recipe: classic
run:
  dir: "/example/linear/run"
  seed: 0
  device: cpu
  precision: auto
  deterministic: false
  memory: null
  tensorboard: false
data:
  workers: 4
  rules: 2
  pairs: [2, 3]
  vocabulary: 8
  examples: 8
model:
  layers: 2
  width: 4
  heads: 1
  kv_heads: 1
  mlp_width: 4
  head_size: null
  dropout: 0
  norm: rms
  norm_epsilon: 1.0e-05
  qk_norm: false
  embedding_norm: false
  activation: gelu
  positions: none
  rotary_base: 10000
  rotary_factor: 1
  rotary_ramp_start: 0
  rotary_ramp_end: 0
  linear_bias: false
  qkv_bias: null
  out_bias: null
  lora: null
  lora_alpha: null
  zero_init: false
  recompute: false
  from: null
  attention: [{kind: delta, causal: true, convolution: 2, timescale: [2, 4], heads: null, kv_heads: null, head_size: null, value_size: null}, {kind: lightning, causal: true, rotary: 1, decay: gated, timescale: null, convolution: 0}]
optimizer:
  name: adamw
  lr: 0.05
  min_lr: 0.005
  warmup: 2
  schedule: cosine
  decay_share: 0.2
  rates: {matrix: 1, embedding: 1, output: 1, vector: 1}
  betas: [0.9, 0.99]
  epsilon: 1.0e-08
  weight_decay: 0.1
  clip: 1
  ema: null
  shard: false
train:
  steps: 12
  epochs: null
  batch: 4
  micro_batch: auto
  validate_every: 4
  checkpoint_every: 250
  keep: 0
  log_every: 2
  patience: null
  freeze: "blocks.*.mlp.*"
  unfreeze: null
  fresh: null
