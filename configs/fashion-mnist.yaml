# Zalando Research's Fashion-MNIST (MIT), where Debian's package puts it, for a GPU.
task: classify
data:
  path: /usr/share/datasets/fashion-mnist/train-images-idx3-ubyte.gz
  test: /usr/share/datasets/fashion-mnist/t10k-images-idx3-ubyte.gz
  download: sudo apt-get install dataset-fashion-mnist
  validation: 0.04
  shift: 1
  flip: true
  workers: 12
model:
  patch: 6
  stride: 2
  layers: 6
  stages: 2 # 14 × 14 tokens, then 7 × 7 of twice the width
  width: 96
  heads: 3
  mlp_width: 256
  attention: {kind: neighborhood, window: 5, bias: relative}
optimizer: {lr: 2e-3, min_lr: 1e-5, warmup: 400, weight_decay: 0.05}
train: {epochs: 72, batch: 256, label_smoothing: 0.1, validate_every: 900, checkpoint_every: 900, log_every: 50}
