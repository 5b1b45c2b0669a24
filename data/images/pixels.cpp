#include <algorithm>
#include <cmath>

#include "data/images/image.h"

namespace heed {
namespace {

// A triangle filter along one axis: for each output, `taps` inputs and their weights.
struct Filter {
  Filter(int64_t outputs, int64_t inputs, double start, double extent) {
    const double step = extent * static_cast<double>(inputs) / static_cast<double>(outputs);
    const double radius = std::max(1.0, std::abs(step));
    taps = static_cast<int64_t>(std::ceil(2 * radius));
    places.resize(outputs * taps);
    weights.resize(outputs * taps);
    for (int64_t i = 0; i < outputs; ++i) {
      const double centre = start * static_cast<double>(inputs) + (static_cast<double>(i) + 0.5) * step - 0.5;
      const auto first = static_cast<int64_t>(std::floor(centre - radius)) + 1;
      float total = 0;
      for (int64_t tap = 0; tap < taps; ++tap) {
        places[i * taps + tap] = std::clamp<int64_t>(first + tap, 0, inputs - 1);
        total += weights[i * taps + tap] =
            static_cast<float>(std::max(0.0, radius - std::abs(static_cast<double>(first + tap) - centre)));
      }
      for (int64_t tap = 0; tap < taps; ++tap) weights[i * taps + tap] /= total;
    }
  }

  int64_t taps;
  std::vector<int64_t> places;
  std::vector<float> weights;
};

// NOLINTNEXTLINE(bugprone-incorrect-roundings): it is never negative, and lround is a call for each pixel
uint8_t rounded(float value) { return static_cast<uint8_t>(value + 0.5F); }

// Colours are summed in four lanes, which one vector holds, so `row` has a spare number at its end.
template <int kChannels>
void resample_row(uint8_t* __restrict out, int64_t out_channels, const float* row, const Filter& filter) {
  constexpr int kLanes = kChannels == 3 ? 4 : 1;
  for (size_t first = 0; first < filter.places.size(); first += filter.taps, out += out_channels) {
    float sums[kLanes] = {};
    for (size_t tap = first; tap < first + filter.taps; ++tap) {
      const float* pixel = row + filter.places[tap] * kChannels;
      for (int c = 0; c < kLanes; ++c) sums[c] += filter.weights[tap] * pixel[c];
    }
    if (out_channels == 3) {
      for (int c = 0; c < 3; ++c) out[c] = rounded(sums[c % kChannels]);
    } else {
      *out = rounded(0.299F * sums[0] + 0.587F * sums[1 % kChannels] + 0.114F * sums[2 % kChannels]);
    }
  }
}

}  // namespace

Image on_white(const Image& with_alpha) {
  const int64_t colours = with_alpha.channels - 1;
  Image result = {with_alpha.height, with_alpha.width, colours};
  result.pixels.reserve(result.height * result.width * colours);
  for (size_t at = 0; at < with_alpha.pixels.size(); at += with_alpha.channels) {
    const int opacity = with_alpha.pixels[at + colours];
    for (int64_t c = 0; c < colours; ++c)
      result.pixels.push_back(255 - ((255 - with_alpha.pixels[at + c]) * opacity + 127) / 255);
  }
  return result;
}

void resample(std::span<uint8_t> out, int64_t height, int64_t width, const Image& image, const View& view) {
  const int64_t channels = std::ssize(out) / (height * width);
  const Filter down(height, image.height, view.top, view.height);
  const Filter across(width, image.width, view.left, view.width);
  const int64_t length = image.width * image.channels;
  std::vector<float> blend(length + 1);
  for (int64_t y = 0; y < height; ++y) {
    std::ranges::fill(blend, 0.0F);
    for (int64_t tap = y * down.taps; tap < (y + 1) * down.taps; ++tap) {
      const uint8_t* row = &image.pixels[down.places[tap] * length];
      const float weight = down.weights[tap];
      if (weight == 0) continue;
      for (int64_t i = 0; i < length; ++i) blend[i] += weight * static_cast<float>(row[i]);
    }
    (image.channels == 1 ? resample_row<1> : resample_row<3>)(&out[y * width * channels], channels,
                                                              blend.data(), across);
  }
}

}  // namespace heed
