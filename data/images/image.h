// Single images: decoding, encoding and resampling.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"

namespace heed {

struct Image {
  int64_t height = 0, width = 0;
  int64_t channels = 3;         // or 1
  std::vector<uint8_t> pixels;  // [height, width, channels]
};

// A file that is cut short or is no image. A data set skips it.
struct Damaged : InputError {
  using InputError::InputError;
};

// The numbers that mean black and white.
struct PixelRange {
  double black = 0, white = 255;

  uint8_t byte_of(double value) const {
    return static_cast<uint8_t>(std::clamp((value - black) * (255 / (white - black)) + 0.5, 0.0, 255.0));
  }
};

// For a PNG of 16 bits: the range to read it by, if not its whole one, and the highest sample that it had.
struct WideSamples {
  std::optional<PixelRange> range;
  std::optional<int> highest;
};

// A JPEG or PNG as a viewer shows it: upright, and on white. The bytes decide the format, and `name` is for
// messages. With a `least_side`, a large JPEG may come smaller, which is faster, but with no side below it.
Image decode_image(const std::string& name, std::string_view bytes, int64_t least_side = 0,
                   WideSamples* wide = nullptr);

std::string encode_png(const Image& image);  // It may also have a fourth channel, the opacity.

// From pixels of grey or colour, each followed by its opacity.
Image on_white(const Image& with_alpha);

// A part of an image, in shares of its sides. A negative width mirrors it. An edge repeats beyond itself.
struct View {
  double top = 0, left = 0, height = 1, width = 1;
};

// Stretches the view over `out`, which is [height, width, channels], averaging where that shrinks it.
void resample(std::span<uint8_t> out, int64_t height, int64_t width, const Image& image,
              const View& view = {});

}  // namespace heed
