# The modern recipe on 187 English and German books, which are 35 million of GPT-2's tokens. For a GPU.
task: language
recipe: modern
data:
  path: ../datasets/novels/*/*.txt
  download: >-
    git clone https://github.com/mahlberg-lab/corpora {here}/../datasets/novels &&
    git -C {here}/../datasets/novels checkout 64b4590 &&
    curl -fL --create-dirs -o {here}/../datasets/gpt2/tokenizer.json
    https://huggingface.co/openai-community/gpt2/resolve/main/tokenizer.json
  tokenizer: ../datasets/gpt2/tokenizer.json
  vocabulary: 50304  # GPT-2's 50,257, padded to a multiple of 128
  validation: 0.01
model: {layers: 8, width: 512}
train: {total_tokens: 29_491_200, validate_every: 300, checkpoint_every: 300}  # 900 steps of 32 × 1024
