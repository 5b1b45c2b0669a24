# The shape of Llama 3.1 8B, from random weights, for a node of eight 80 GB GPUs:
#   train configs/llama-8b.yaml --gpus 8
# GPT-2's token shards fit in its larger vocabulary. A checkpoint takes 96 GB of disk.
extends: gpt2.yaml
data: {vocabulary: 128256, context: 8192}
model:
  layers: 32
  width: 4096
  heads: 32
  kv_heads: 8
  mlp_width: 14336
  norm: rms
  activation: swiglu
  positions: rotary
  rotary_base: 500000
  linear_bias: false
  tie_embeddings: false
optimizer: {lr: 3e-4, shard: true}
train: {batch: 96}  # 12 for each GPU, which passes of 1 to 4 examples share without padding
