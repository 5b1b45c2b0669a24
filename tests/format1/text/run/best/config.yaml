task: language
run:
  dir: "/tmp/example/text/run"
  seed: 0
  device: cpu
  precision: auto
  deterministic: false
  memory: null
data:
  path: ["/tmp/example/text/a.txt", "/tmp/example/text/b.json", "/tmp/example/text/more"]
  download: null
  workers: 4
  validation: 0.2
  test: null
  context: 8
  tokenizer: chars
  field: text
  vocabulary: null
  separator: null
model:
  layers: 1
  width: 4
  heads: 1
  kv_heads: 1
  mlp_width: 4
  head_size: null
  dropout: 0
  norm: layer
  norm_epsilon: 1.0e-05
  activation: gelu
  positions: learned
  rotary_base: 10000
  rotary_factor: 1
  rotary_ramp_start: 0
  rotary_ramp_end: 0
  linear_bias: true
  qkv_bias: null
  out_bias: null
  recompute: false
  from: null
  attention: {kind: flash, causal: true, dropout: 0, scale: null, window: null, bias: none, memory: 0}
  tie_embeddings: true
optimizer:
  name: adamw
  lr: 0.03
  min_lr: 0.003
  warmup: 2
  schedule: cosine
  betas: [0.9, 0.99]
  weight_decay: 0.1
  clip: 1
  shard: false
train:
  steps: null
  epochs: 2
  batch: 8
  micro_batch: auto
  validate_every: 4
  checkpoint_every: 250
  log_every: 1
  patience: null
predict:
  tokens: 4
  temperature: 0.8
  top_k: 0
  top_p: 1
  stop: true
  cache: true
