task: language
recipe: modern
run:
  dir: "/example/modern/run"
  seed: 0
  device: cpu
  precision: auto
  deterministic: false
  memory: null
  tensorboard: false
data:
  path: ["/example/modern/a.txt", "/example/modern/b.txt"]
  download: null
  workers: 4
  rules: 2
  validation: 0.1
  test: null
  context: 8
  tokenizer: chars
  field: text
  vocabulary: null
  separator: null
  order: shuffled
  mixture: [3, 1]
model:
  layers: 1
  width: 4
  heads: 1
  kv_heads: 1
  mlp_width: 8
  head_size: null
  dropout: 0
  norm: rms
  norm_epsilon: 1.0e-05
  qk_norm: true
  embedding_norm: true
  activation: relu2
  positions: rotary
  rotary_base: 10000
  rotary_factor: 1
  rotary_ramp_start: 0
  rotary_ramp_end: 0
  linear_bias: false
  qkv_bias: null
  out_bias: null
  lora: null
  lora_alpha: null
  zero_init: true
  recompute: false
  from: null
  attention: {kind: flash, causal: true, dropout: 0, scale: null, window: null, bias: none, memory: 0, softcap: 2, sinks: true, gate: true, rotary: 0.5, convolution: 2}
  tie_embeddings: false
  logit_cap: 15
optimizer:
  name: muon
  lr: 0.05
  min_lr: 0
  warmup: 0
  schedule: wsd
  decay_share: 0.7
  rates: {matrix: 1, embedding: 1, output: 1, vector: 0.5}
  betas: [0.8, 0.95]
  epsilon: 1.0e-10
  momentum: 0.95
  weight_decay: 0
  clip: 1
  ema: 0.8
  shard: false
train:
  steps: 12
  epochs: null
  batch: 4
  micro_batch: auto
  validate_every: 4
  checkpoint_every: 2
  keep: 1
  log_every: 2
  patience: null
  freeze: null
  unfreeze: null
  fresh: null
  total_tokens: null
predict:
  tokens: 256
  temperature: 0.8
  top_k: 0
  top_p: 1
  stop: true
  cache: true
