#include "layers/models/vision.h"

#include <numbers>
#include <numeric>
#include <utility>

#include "kernels/embedding.h"
#include "kernels/map.h"
#include "kernels/sum.h"
#include "layers/ops/general.h"
#include "layers/ops/gradient.h"

namespace heed {
namespace {

constexpr int64_t kGroupBits = 8;
constexpr int64_t kDigitBits = 3;    // FSQ's 8 levels reconstruct better than 4 or 32
constexpr float kOutputGain = 0.1F;  // so that the first images are near grey, and not noise

// On a clip, layers take turns over space and over time, except those whose window spans both.
TransformerOptions causal_in_time(TransformerOptions model, const Patching& patching) {
  if (patching.size.size() < 3) return model;
  const std::vector<AttentionOptions> given = std::exchange(model.attention, {});
  for (int64_t i = 0; i < model.layers; ++i) {
    AttentionOptions& layer = model.attention.emplace_back(given[i % given.size()]);
    if (kind_of_attention(layer.kind).is_causal_by_axis) {
      if (layer.causal_axes.size() <= 1) layer.causal_axes = {true, layer.causal, layer.causal};
    } else {
      layer.span = i % 2 == 0 ? AttentionSpan::space : AttentionSpan::time;
      layer.causal = layer.causal || layer.span == AttentionSpan::time;
    }
  }
  return model;
}

// FSQ's digits share the bits as evenly as they can. The other quantizers have a digit for each bit.
Shape bits_of_digits(const AutoencoderOptions& options) {
  const int64_t count =
      options.quantizer == Quantizer::fsq ? ceil_div(options.bits, kDigitBits) : options.bits;
  Shape bits(count);
  for (int64_t i = 0; i < count; ++i) bits[i] = (options.bits + i) / count;
  return bits;
}

// fp32 [codes, digits]
Tensor digits_of(const std::vector<int32_t>& codes, const Shape& digit_bits) {
  std::vector<float> digits;
  for (int32_t code : codes) {
    for (const int64_t bits : digit_bits) {
      digits.push_back(static_cast<float>(code & ((1 << bits) - 1)));
      code >>= bits;
    }
  }
  return Tensor::from(digits, {std::ssize(codes), std::ssize(digit_bits)});
}

Tensor is_at_most_zero(const Tensor& x) {
  return map(MapOp::less_equal, x, Tensor::zeros({}, DType::f32, x.device()));
}

// [examples, 1]: the sum of each one's elements.
Var by_example(const Var& x) { return sum(reshape(x, {x.size(0), -1}), 1); }

// For counts, of which a padding example's are 0.
Tensor at_least_one(const Tensor& count) { return map(MapOp::add, count, is_at_most_zero(count)); }

Tensor clamped(const Tensor& x) { return map(MapOp::clamp, x); }

// A patch fades linearly across the pixels that it shares with a neighbour. Returns the weight of each of its
// values, and [height, width, channels], the sum of the weights at each pixel, which is below 1 near the
// border.
std::pair<Tensor, Tensor> taper_and_coverage(const Patching& p) {
  const size_t down = p.size.size() - 2, across = down + 1;
  const auto weight = [&](size_t axis, int64_t i) {
    const auto inward = static_cast<float>(std::min(i, p.patch[axis] - 1 - i));
    return std::min(1.0F, (inward + 0.5F) / static_cast<float>(p.patch[axis] - p.stride[axis]));
  };
  const auto covered = [&](size_t axis, int64_t pixel) {
    float total = 0;
    for (int64_t start = 0; start < p.size[axis]; start += p.stride[axis]) {
      const int64_t i = pixel + (p.patch[axis] - p.stride[axis]) / 2 - start;
      if (i >= 0 && i < p.patch[axis]) total += weight(axis, i);
    }
    return total;
  };
  std::vector<float> taper(p.values()), coverage(p.size[down] * p.size[across] * p.channels);
  for (int64_t i = 0; i < std::ssize(taper); ++i) {
    const int64_t pixel = i / p.channels;
    taper[i] =
        weight(down, pixel / p.patch[across] % p.patch[down]) * weight(across, pixel % p.patch[across]);
  }
  for (int64_t i = 0; i < std::ssize(coverage); ++i)
    coverage[i] =
        covered(down, i / p.channels / p.size[across]) * covered(across, i / p.channels % p.size[across]);
  return {Tensor::from(taper, {p.values()}),
          Tensor::from(coverage, {p.size[down], p.size[across], p.channels})};
}

}  // namespace

Autoencoder::Autoencoder(Parameters& parameters, const TransformerOptions& model,
                         const AutoencoderOptions& options)
    : options_(options),
      digit_bits_(bits_of_digits(options)),
      from_pixels_(parameters, "encoder.input", options.patching.values(), model.width, true, 1,
                   Role::embedding),
      encoder_(parameters, causal_in_time(model, options.patching), options.patching.grid(), "encoder."),
      to_bits_(parameters, "encoder.output", model.width, std::ssize(digit_bits_), true, 1, Role::output),
      from_bits_(parameters, "decoder.input", std::ssize(digit_bits_), model.width, true, 1, Role::embedding),
      decoder_(parameters, causal_in_time(model, options.patching), options.patching.grid(), "decoder."),
      to_pixels_(parameters, "decoder.output", model.width, options.patching.values(), true, kOutputGain,
                 Role::output),
      ssim_(parameters, options.patching.size.end()[-2], options.patching.size.back()) {
  std::vector<float> powers, half_ranges;
  for (int64_t below = 0; const int64_t bits : digit_bits_) {
    powers.push_back(static_cast<float>(1 << std::exchange(below, below + bits)));
    half_ranges.push_back(static_cast<float>((1 << bits) - 1) / 2);
  }
  powers_ = &parameters.add_constant(Tensor::from(powers, {std::ssize(powers)}));
  half_ranges_ = &parameters.add_constant(Tensor::from(half_ranges, {std::ssize(powers)}));
  std::vector<int32_t> bytes(1 << kGroupBits);
  std::iota(bytes.begin(), bytes.end(), 0);
  group_signs_ = &parameters.add_constant(affine(digits_of(bytes, Shape(kGroupBits, 1)), 2, -1));
  if (options.patching.patch == options.patching.stride) return;
  const auto [taper, coverage] = taper_and_coverage(options.patching);
  taper_ = &parameters.add_constant(taper);
  coverage_ = &parameters.add_constant(coverage);
}

// BSQ's sphere has the radius √bits here, so that it passes through the codes, whose entries are ±1.
Var Autoencoder::latents(const Tensor& examples, const Pass& pass) const {
  const Tensor patches = options_.patching.cut(examples, from_pixels_.dtype());
  const Var z = cast(to_bits_(encoder_(from_pixels_(patches), pass)), DType::f32);
  if (options_.quantizer == Quantizer::fsq) return tanh(z);
  return options_.quantizer == Quantizer::bsq ? z / sqrt(mean(z * z, 2) + 1e-6F) : z;
}

Var Autoencoder::decoded(const Var& rounded, const Pass& pass) const {
  const Var patches = to_pixels_(decoder_(from_bits_(cast(rounded, from_bits_.dtype())), pass));
  if (taper_ == nullptr) return options_.patching.join(patches);
  return options_.patching.join(patches * *taper_) / *coverage_;
}

Tensor Autoencoder::digits(const Tensor& latents) const {
  if (options_.quantizer != Quantizer::fsq) return affine(is_at_most_zero(latents), -1, 1);
  const Tensor scaled = map(MapOp::multiply, affine(latents, 1, 1), *half_ranges_);
  return cast(cast(affine(scaled, 1, 0.5F), DType::i32), DType::f32);  // which truncates
}

Tensor Autoencoder::rounded(const Tensor& digits) const {
  return affine(map(MapOp::divide, digits, *half_ranges_), 1, -1);
}

Tensor Autoencoder::codes(const Tensor& latents) const {
  const Tensor values = map(MapOp::multiply, digits(latents), *powers_).view({-1, powers_->count()});
  return cast(sum_to(values, {values.size(0), 1}), DType::i32).view({-1});
}

// A code's probability is the softmax of its negated squared distance, so a bit is set with sigmoid(4 z).
// Each token should be sure of its code, and an example's tokens should spread over all codes.
Var Autoencoder::entropy_term(const Var& latents, const Tensor& is_real, const Tensor& tokens) const {
  const Var odds = latents * 4;
  Var total = sum((softplus(odds) - odds * sigmoid(odds) + std::numbers::ln2_v<float>)*is_real);
  const Tensor shares = map(MapOp::divide, is_real.view({tokens.size(0), -1}), at_least_one(tokens));
  for (int64_t first = 0; first < options_.bits; first += kGroupBits) {
    const int64_t bits = std::min(kGroupBits, options_.bits - first);
    const Tensor halves = affine(group_signs_->slice(0, 0, 1 << bits).slice(1, 0, bits), 0.5F);
    const Var each = softmax(matmul(slice(odds, 2, first, first + bits), halves.transpose(0, 1)));
    const Var use = matmul(shares.view({tokens.size(0), 1, -1}), each);
    total = total + sum(by_example(use * log(use + 1e-9F)) * tokens);
  }
  return total * (1 / static_cast<float>(options_.bits));
}

Score Autoencoder::score(const std::vector<Tensor>& batch, const Pass& pass) const {
  const Patching& patching = options_.patching;
  const Tensor truth = Tensor::empty(batch.at(0).shape(), DType::f32, batch[0].device());
  launch(Map{.op = MapOp::affine, .out = truth, .a = batch[0], .scale = 2.0F / 255, .shift = -1});
  const Var z = latents(batch[0], pass);
  const Tensor nearest = rounded(digits(z.value));
  // The gradient goes straight through the rounding.
  const Var made =
      decoded(record(nearest, {z.grad}, [dz = z.grad](const Tensor& dy) { add_gradient(dz, dy); }), pass);

  // A short clip is padded, and so is the patch of the first frame. What is not real does not count.
  const int64_t examples = truth.size(0), frames = batch.at(1).size(1);
  const int64_t depth = patching.size.size() == 3 ? patching.patch[0] : 1;
  const Patching in_time = {{frames}, {depth}, {depth}, 1, true};
  const Tensor real_frames = in_time.cut(batch[1].view({examples, frames, 1}), DType::f32);
  const int64_t times = real_frames.size(1), places = z.size(1) / times;
  const Tensor is_real =
      reshape(clamped(sum_to(real_frames, {examples, times, 1})).expand({examples, times, places}),
              {examples, -1, 1});
  const Tensor tokens = by_example(is_real).value;
  const Tensor shares = map(MapOp::divide, batch[1], at_least_one(by_example(batch[1]).value));
  // [examples, 1]: the mean over the real frames, of what has any number of values for each frame.
  const auto frame_mean = [&](const Var& x) {
    return by_example(reshape(mean(reshape(x, {examples, frames, -1}), 2), {examples, frames}) * shares);
  };
  const auto pixel_mean = [&](const Var& x) {
    return frame_mean(mean(reshape(x, {-1, truth.size(-2) * truth.size(-1)}), 1));
  };
  const auto similarity = [&](const Var& pixels) {
    const Shape images = {-1, truth.size(-3), truth.size(-2), truth.size(-1)};
    return frame_mean(ssim_(reshape(pixels, images), truth.view(images)));
  };

  const Var miss = made - truth;
  Var loss = pixel_mean(miss * miss);
  if (options_.structural > 0)
    loss = loss - (similarity(made) + -1) * static_cast<float>(options_.structural);
  Score score = {sum(loss * tokens), sum_to(tokens, {})};
  const bool is_binary = options_.quantizer != Quantizer::fsq;
  if (is_binary && options_.commitment > 0) {
    const Var gap = z - nearest;
    score.loss =
        score.loss + sum(gap * gap * is_real) *
                         static_cast<float>(options_.commitment / static_cast<double>(options_.bits));
  }
  if (is_binary && options_.entropy > 0)
    score.loss = score.loss + entropy_term(z, is_real, tokens) * static_cast<float>(options_.entropy);
  if (pass.is_training()) return score;

  const Var shown = clamped(made.value), shown_miss = shown - truth;
  const Var error = pixel_mean(shown_miss * shown_miss) * 0.25F;  // for pixels from 0 to 1
  const Var psnr = log(error + 1e-10F) * (-10 / std::numbers::ln10_v<float>);
  score.sums = Tensor::zeros({kFirstCode + (int64_t{1} << options_.bits)}, DType::f32, truth.device());
  copy(score.sums.select(0, kExamples), sum(clamped(tokens)).value);
  copy(score.sums.select(0, kPsnr), sum(psnr * clamped(tokens)).value);
  copy(score.sums.select(0, kSsim), sum(similarity(shown)).value);
  copy(score.sums.select(0, kError), sum(error).value);
  // The gradient of a lookup adds to each row that was named, which here counts the codes.
  launch(EmbedBackward{score.sums.slice(0, kFirstCode, score.sums.count()).view({-1, 1}),
                       contiguous(is_real).view({-1, 1}), codes(z.value)});
  return score;
}

std::vector<int32_t> Autoencoder::encode(const std::vector<uint8_t>& pixels) const {
  const Tape pause(Tape::Mode::paused);
  Shape shape = options_.patching.size;
  shape.insert(shape.begin(), 1);
  shape.push_back(options_.patching.channels);
  return codes(latents(Tensor::from(pixels, shape, powers_->device()), {}).value).to_vector<int32_t>();
}

std::vector<uint8_t> Autoencoder::decode(const std::vector<int32_t>& tokens) const {
  const Tape pause(Tape::Mode::paused);
  const Tensor all = digits_of(tokens, digit_bits_).to(powers_->device()).view({1, -1, powers_->count()});
  const Tensor pixels = clamped(decoded(rounded(all), {}).value);
  const Tensor bytes = Tensor::empty(pixels.shape(), DType::u8, pixels.device());
  launch(Map{.op = MapOp::affine, .out = bytes, .a = pixels, .scale = 127.5F, .shift = 128});  // truncates
  return bytes.to_vector<uint8_t>();
}

}  // namespace heed
