// Which numbers mean black and white.
#include <algorithm>

#include "data/images/image_dataset.h"

namespace heed {
namespace {

// The least and the most of some numbers and 0.
struct Extent {
  double least = 0, most = 0;

  void add(const Extent& other) { *this = {std::min(least, other.least), std::max(most, other.most)}; }
  bool lies_in(const PixelRange& range) const {
    const double overshoot = 0.01 * (range.white - range.black);
    return least >= std::min(range.black, 0.0) - overshoot && most <= range.white + overshoot;
  }
};

bool holds_bytes(const Array& array) { return array.kind() == 'u' && array.element_bytes() == 1; }

Extent sampled_extent(const Array& array) {
  const int64_t rows = array.shape()[0], sampled = std::min<int64_t>(rows, 256);
  Extent extent;
  for (int64_t i = 0; i < sampled; ++i) {
    const auto [least, most] = std::ranges::minmax(array.row(i * rows / sampled));
    extent.add({least, most});
  }
  return extent;
}

// The first of the usual ranges that holds the numbers, of which `array` has the widest.
PixelRange usual_range(const Extent& extent, const Array& array) {
  const double highest = array.kind() == 'u' && array.element_bytes() == 2 ? 65535 : 255;
  for (const auto& [black, white] : {PixelRange{0, 1}, {-1, 1}, {0, 255}, {0, highest}}) {
    constexpr double kOvershoot = 1.01;
    if (extent.least >= white - kOvershoot * (white - black) && extent.most <= kOvershoot * white)
      return {black, white};
  }
  refuse(array.contents().path(), " holds numbers from ", extent.least, " to ", extent.most,
         ", but images span 0 to 255, 0 to 1 or -1 to 1; set data.range to the numbers that mean black and "
         "white");
}

// Empty if the numbers fit the range. Those of 14 bits reach a quarter of the range of 16.
std::string misfit(const std::string& name, const Extent& extent, const PixelRange& range) {
  const bool is_dark = extent.most > 0 && extent.most - range.black <= (range.white - range.black) / 4;
  if (!is_dark && extent.lies_in(range)) return "";
  return message(name, " has numbers ", extent.least < 0 ? message("from ", extent.least) : "up", " to ",
                 extent.most, ", which are ", is_dark ? "dark" : "clipped", " where black is ", range.black,
                 " and white ", range.white);
}

constexpr const char* kRangeAdvice =
    "; if that is not meant, set data.range to the numbers that mean black and white";

}  // namespace

// A model that was trained on floats from 0 to 1 must still read a JPEG.
std::optional<PixelRange> ExampleFormat::byte_range() const {
  const std::optional<PixelRange>& given = reading.range;
  return given && !range && given->black >= 0 && given->white <= 255 ? given : std::nullopt;
}

void settle_range(std::vector<Source>& sources, ExampleFormat& format, bool is_training) {
  const ReadOptions& reading = format.reading;
  std::vector<std::pair<Source*, Extent>> arrays;
  Extent joint;
  const Array* widest = nullptr;
  for (Source& source : sources) {
    if (!source.array) continue;
    const Array& array = *source.array;
    if (reading.rules == 1 && !reading.range) {
      if (!holds_bytes(array)) source.layout.range = usual_range(sampled_extent(array), array);
      continue;
    }
    const Extent extent = is_training || !holds_bytes(array) ? sampled_extent(array) : Extent();
    arrays.emplace_back(&source, extent);
    if (holds_bytes(array)) continue;
    if (widest == nullptr || extent.least < joint.least || extent.most > joint.most) widest = &array;
    joint.add(extent);
  }
  std::optional<PixelRange> wide = reading.range ? reading.range : format.range;
  if (!wide && widest != nullptr) wide = usual_range(joint, *widest);
  if (is_training && widest != nullptr) format.range = wide;

  Tally misfits;
  for (const auto& [source, extent] : arrays) {
    const PixelRange range = source->layout.range =
        (holds_bytes(*source->array) ? format.byte_range() : wide).value_or(PixelRange());
    const std::string fault = misfit(source->files[0], extent, range);
    require(is_training || reading.range || extent.lies_in(range), fault, ", as in the training data",
            kRangeAdvice);
    if (!fault.empty()) misfits.add(fault);
  }
  if (misfits) warn(misfits.places() + kRangeAdvice);
}

void check_wide_images(const std::string& key, int highest_sample, const ReadOptions& reading) {
  if (highest_sample < 0) return;
  const std::string fault =
      misfit(key + ", in its images of 16 bits,", {0, static_cast<double>(highest_sample)},
             reading.range.value_or(PixelRange{0, 65535}));
  if (!fault.empty()) warn(fault + kRangeAdvice);
}

}  // namespace heed
