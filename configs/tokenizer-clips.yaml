# A tokenizer for your own clips and images, which keeps to 8 GiB. Give it videos or folders of frames:
#   train configs/tokenizer-clips.yaml data.path=FOLDER
task: reconstruct
run: {memory: 8GiB}
data:
  path: ../datasets/clips
  download: mkdir -p {here}/../datasets && ln -s /YOUR/VIDEOS {here}/../datasets/clips
  size: [17, 128, 128]
  flip: true
  workers: 16
model:
  patch: [4, 8, 8]
  bits: 18
  layers: 8 # over space and over time in turn
  width: 384
  heads: 6
  attention: {kind: flash, window: [5, 9, 9], bias: relative, memory: 4}
optimizer: {lr: 5e-4, warmup: 500, weight_decay: 0.01}
train: {steps: 20000, batch: 32, validate_every: 1000, checkpoint_every: 1000}
