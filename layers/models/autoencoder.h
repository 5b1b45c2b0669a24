#pragma once

#include "layers/model.h"
#include "layers/models/patching.h"
#include "layers/transformer.h"

namespace heed {

struct AutoencoderOptions {
  Patching patching;
  int64_t bits = 16;
  double commitment = 0, entropy = 0;  // the weights of those terms
};

// A tokenizer for images and clips: an encoder, lookup-free quantisation to the signs of `bits` numbers,
// and a decoder. Both are causal in time. docs/reconstruct.md gives the loss.
class Autoencoder : public Model {
 public:
  // Score::sums: of the examples, of their PSNR and their mean squared error, and then each code's count.
  enum Sum : uint8_t { kExamples, kPsnr, kError, kFirstCode };

  Autoencoder(Parameters& parameters, const TransformerOptions& model, const AutoencoderOptions& options);

  // The batch has the fields of `Examples` in data/images. The count is of tokens.
  Score score(const std::vector<Tensor>& batch, const Pass& pass) const override;

  // Between one example's bytes and its tokens, row-major on the grid.
  std::vector<int32_t> encode(const std::vector<uint8_t>& pixels) const;
  std::vector<uint8_t> decode(const std::vector<int32_t>& tokens) const;

 private:
  Var latents(const Tensor& patches, const Pass& pass) const;  // fp32 [examples, tokens, bits]
  Var decoded(const Var& signs, const Pass& pass) const;       // fp32 patches
  Tensor codes(const Tensor& latents) const;                   // int32 [examples × tokens]
  Var entropy_term(const Var& latents, const Tensor& is_real, const Tensor& tokens) const;

  AutoencoderOptions options_;
  Linear from_pixels_;
  Transformer encoder_;
  Linear to_bits_, from_bits_;
  Transformer decoder_;
  Linear to_pixels_;
  const Tensor* powers_;       // of two, one for each bit
  const Tensor* group_signs_;  // [256, 8]: the bits of each byte, as ±1
};

}  // namespace heed
