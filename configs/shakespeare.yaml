# nanoGPT's character model of Shakespeare, for a GPU.
task: language
data:
  path: ../datasets/tinyshakespeare.txt
  download: >-
    curl -fL --create-dirs -o {here}/../datasets/tinyshakespeare.txt
    https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
  tokenizer: chars
  validation: 0.1
  context: 256
model: {layers: 6, heads: 6, width: 384, dropout: 0.2, linear_bias: false, attention: flash}
# nanoGPT's optimizer is heed's default: AdamW, at a rate of 1e-3 that falls to a tenth along a cosine.
train: {steps: 5000, batch: 64}
