// The models for images and video.
#pragma once

#include "core/tensor.h"
#include "layers/model.h"
#include "layers/transformer.h"

namespace heed {

// How examples of [size..., channels] are cut into patches. An axis has ⌈size / stride⌉ of them, and is
// padded with zeros, mid-grey in an image, at both ends to hold them.
struct Patching {
  Shape size, patch, stride;
  int64_t channels;
  bool first_frame_alone = false;  // all the padding of the first axis goes before it

  Shape grid() const;
  int64_t values() const { return count_of(patch) * channels; }  // in a patch

  // From [batch, size..., channels] to [batch, patches, values]. Bytes come to span -1 to 1.
  Tensor cut(const Tensor& examples, DType dtype) const;
  // The way back, in fp32. Patches are added where they overlap.
  Var join(const Var& patches) const;
};

struct ClassifierOptions {
  Patching patching;
  int64_t classes = 2;
  int64_t stages = 1;  // Each after the first merges 2 × 2 tokens, and has twice the width and the heads.
  bool multi_label = false;
  double label_smoothing = 0;
};

// Labels images, clips or sequences. It pools by the class token if the body has one, or else by the mean.
class Classifier : public Model {
 public:
  Classifier(Parameters& parameters, const TransformerOptions& model, const ClassifierOptions& options);

  // The batch has the fields of `Examples` in data/images. The sums are the examples that are right and, for
  // few enough classes, a confusion matrix of [true, predicted].
  Score score(const std::vector<Tensor>& batch, const Pass& pass) const override;
  static int64_t sums_for(const ClassifierOptions& options);

  // fp32 [examples, classes].
  Tensor probabilities(const Tensor& examples) const;

 private:
  struct Stage {
    Shape grid;
    Linear input;  // from patches, or from the merged tokens of the stage before
    Transformer body;
  };

  Var logits(const Tensor& examples, const Pass& pass) const;
  Tensor sums(const Tensor& scores, const Tensor& wanted, const Tensor& is_real) const;

  ClassifierOptions options_;
  std::vector<Stage> stages_;
  const Var *head_, *head_bias_;
};

// The structural similarity of Wang et al. (2004), with their 11 × 11 Gaussian window.
class Ssim {
 public:
  Ssim(Parameters& parameters, int64_t height, int64_t width);
  // From two fp32 [images, height, width, channels] that span -1 to 1, to [images, 1].
  Var operator()(const Var& x, const Var& y) const;

 private:
  const Tensor *down_, *across_;
};

enum class Quantizer : uint8_t { lfq, bsq, fsq };

struct AutoencoderOptions {
  Patching patching;  // Its patches may overlap in space.
  int64_t bits = 16;
  double commitment = 0.01, entropy = 0.001, structural = 0;  // the weights of those terms
  Quantizer quantizer = Quantizer::lfq;
};

// A tokenizer for images and clips: an encoder, lookup-free quantisation of its numbers to the digits of a
// token, and a decoder. Both are causal in time. docs/reconstruct.md gives the loss.
class Autoencoder : public Model {
 public:
  // Score::sums: of the examples, of their PSNR, SSIM and mean squared error, and then each code's count.
  enum Sum : uint8_t { kExamples, kPsnr, kSsim, kError, kFirstCode };

  Autoencoder(Parameters& parameters, const TransformerOptions& model, const AutoencoderOptions& options);

  // The batch has the fields of `Examples` in data/images. The count is of tokens.
  Score score(const std::vector<Tensor>& batch, const Pass& pass) const override;

  // Between one example's bytes and its tokens, row-major on the grid.
  std::vector<int32_t> encode(const std::vector<uint8_t>& pixels) const;
  std::vector<uint8_t> decode(const std::vector<int32_t>& tokens) const;

 private:
  Var latents(const Tensor& examples, const Pass& pass) const;  // fp32 [examples, tokens, digits]
  Var decoded(const Var& rounded, const Pass& pass) const;      // fp32 [examples, size..., channels]
  Tensor digits(const Tensor& latents) const;                   // fp32, each from 0 to its levels less 1
  Tensor rounded(const Tensor& digits) const;                   // what they stand for, from -1 to 1
  Tensor codes(const Tensor& latents) const;                    // int32 [examples × tokens]
  Var entropy_term(const Var& latents, const Tensor& is_real, const Tensor& tokens) const;

  AutoencoderOptions options_;
  Shape digit_bits_;  // from the token's lowest bits on
  Linear from_pixels_;
  Transformer encoder_;
  Linear to_bits_, from_bits_;
  Transformer decoder_;
  Linear to_pixels_;
  const Tensor *powers_, *half_ranges_;  // for each digit: its place value, and half its largest value
  const Tensor* group_signs_;            // [256, 8]: the bits of each byte, as ±1
  // Where patches overlap: the weight of each of a patch's values, and the sum of those at each pixel.
  const Tensor *taper_ = nullptr, *coverage_ = nullptr;
  Ssim ssim_;
};

}  // namespace heed
