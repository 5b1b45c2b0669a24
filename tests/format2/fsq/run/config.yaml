task: reconstruct
recipe: classic
run:
  dir: "."
  seed: 0
  device: cpu
  precision: auto
  deterministic: false
  memory: null
  tensorboard: false
data:
  path: "/example/fsq/bars.npy"
  download: null
  workers: 4
  rules: 2
  validation: 0.25
  test: null
  size: null
  channels: null
  fit: stretch
  range: [0, 4095]
  fps: null
  crop: 1
  shift: 0
  flip: false
model:
  layers: 1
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
  positions: learned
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
  attention: {kind: flash, causal: false, dropout: 0, scale: null, window: null, bias: none, memory: 0, softcap: null, sinks: false, gate: false, rotary: 1, convolution: 0}
  patch: 2
  bits: 7
  quantizer: fsq
  overlap: 1
optimizer:
  name: adamw
  lr: 0.03
  min_lr: 0.003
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
  freeze: null
  unfreeze: null
  fresh: null
  commitment: 0.01
  entropy: 0.001
  structural: 0.03
