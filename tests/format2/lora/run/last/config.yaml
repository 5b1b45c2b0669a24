task: language
recipe: classic
run:
  dir: "/example/lora/run"
  seed: 0
  device: cpu
  precision: auto
  deterministic: false
  memory: null
  tensorboard: false
data:
  path: "/example/lora/pairs.jsonl"
  download: null
  workers: 4
  rules: 2
  validation: 0.25
  test: null
  context: 12
  tokenizer: "/example/lora/tokenizer.json"
  field: text
  vocabulary: null
  separator: null
  order: random
  mixture: null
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
  qk_norm: true
  embedding_norm: false
  activation: swiglu
  positions: rotary
  rotary_base: 10000
  rotary_factor: 1
  rotary_ramp_start: 0
  rotary_ramp_end: 0
  linear_bias: false
  qkv_bias: null
  out_bias: null
  lora: 2
  lora_alpha: 4
  zero_init: false
  recompute: false
  from: "/example/lora/base"
  attention: {kind: flash, causal: true, dropout: 0, scale: null, window: null, bias: none, memory: 0, softcap: null, sinks: false, gate: false, rotary: 1, convolution: 0}
  tie_embeddings: true
  logit_cap: null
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
  freeze: null
  unfreeze: null
  fresh: ["blocks.0.attention.k_norm.weight", "blocks.0.attention.q_norm.weight"]
  total_tokens: null
predict:
  tokens: 256
  temperature: 0.8
  top_k: 0
  top_p: 1
  stop: true
  cache: true
