# A tokenizer for 20 videos of signed words, by Intel (CC BY 4.0). A token of 18 bits stands for 4 × 8 × 8 pixels.
task: reconstruct
data:
  path: ../datasets/sign-clips
  download: >-
    mkdir -p {here}/../datasets/sign-clips &&
    curl -fL https://github.com/intel-iot-devkit/sample-videos/archive/master.tar.gz |
    tar -xz -C {here}/../datasets/sign-clips --strip-components=2 --wildcards '*/asl_gestures/*.mkv'
  validation:
    - ../datasets/sign-clips/book.mkv
    - ../datasets/sign-clips/milk.mkv
    - ../datasets/sign-clips/sorry.mkv
    - ../datasets/sign-clips/yes.mkv
  size: [17, 128, 128]
  shift: 4
  flip: true
  workers: 16
model:
  patch: [4, 8, 8]
  overlap: 2
  bits: 18
  quantizer: fsq
  layers: 6
  width: 384
  heads: 6
  norm: rms
  activation: relu2
  qk_norm: true
  zero_init: true
  attention: {kind: neighborhood, window: [2, 5, 5], bias: relative}
optimizer:
  name: muon
  lr: 0.01
  min_lr: 0
  warmup: 50
  schedule: wsd
  decay_share: 0.7
  rates: {embedding: 0.5}
  weight_decay: 0.1
train: {steps: 7500, batch: 8, validate_every: 7500, checkpoint_every: 7500, log_every: 100}
