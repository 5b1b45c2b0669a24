# Turns each photograph of sign-digits.yaml into 12 × 12 tokens of 16 bits.
task: reconstruct
data:
  path: ../datasets/sign-digits
  download: >-
    mkdir -p {here}/../datasets/sign-digits &&
    curl -fL https://github.com/ardamavi/Sign-Language-Digits-Dataset/archive/master.tar.gz |
    tar -xz -C {here}/../datasets/sign-digits --strip-components=2 --wildcards '*/Dataset/*'
  validation: 0.2
  size: [96, 96]
  shift: 4
  flip: true
  workers: 12
model:
  patch: 8
  overlap: 2
  bits: 16
  quantizer: fsq
  layers: 2 # in the encoder, and again in the decoder
  width: 256
  heads: 4
  norm: rms
  activation: relu2
  qk_norm: true
  zero_init: true
  attention: {kind: neighborhood, window: 5, bias: relative}
optimizer:
  name: muon
  lr: 0.015
  min_lr: 0
  warmup: 50
  schedule: wsd
  decay_share: 0.7
  rates: {embedding: 0.5}
  weight_decay: 0.01
train: {steps: 7500, batch: 64, validate_every: 1500, checkpoint_every: 1500, log_every: 100}
