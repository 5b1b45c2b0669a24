task: forecast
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
  path: "/example/forecast/sales.csv"
  download: null
  workers: 4
  rules: 2
  context: 8
  horizon: 2
  time: null
  id: [shop]
  columns: null
  targets: [sales]
  future: [price, event]
  categories: null
  frequency: auto
  season: auto
  split: [null, 6, 0]
  validation_windows: 8192
  missing: null
  decimal: auto
  date_order: auto
model:
  layers: 1
  width: 4
  heads: 1
  kv_heads: 1
  mlp_width: 4
  head_size: null
  dropout: 0.1
  norm: layer
  norm_epsilon: 1.0e-05
  qk_norm: false
  embedding_norm: false
  activation: gelu
  positions: learned
  rotary_base: 10000
  rotary_factor: 1
  rotary_ramp_start: 0
  rotary_ramp_end: 0
  linear_bias: true
  qkv_bias: null
  out_bias: null
  lora: null
  lora_alpha: null
  zero_init: false
  recompute: false
  from: null
  attention: {kind: flash, causal: false, dropout: 0.1, scale: null, window: null, bias: none, memory: 0, softcap: null, sinks: false, gate: false, rotary: 1, convolution: 0}
  quantiles: [0.1, 0.5, 0.9]
  calibration: null
  kind: encoder
  linear_path: true
  linear_penalty: auto
  patch: 2
  stride: 2
  decoder_layers: 1
  start_rows: 48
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
  weight_decay: 0.5
  clip: 1
  ema: 0.5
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
predict:
  weights: null
