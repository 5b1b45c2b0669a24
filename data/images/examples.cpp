// Loads an item as an example, with its augmentation.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/parallel.h"
#include "core/random.h"
#include "data/images/image_dataset.h"

namespace heed {
namespace {

View random_view(const Augmentation& augmentation, const Shape& size, const RandomBits& bits) {
  const auto uniform = [&](int i) { return (bits.half_word(i) + 0.5) * 0x1p-16; };
  const double side = 1 - (1 - augmentation.crop) * uniform(0);
  const auto edge = [&](int i, int64_t pixels) {
    const auto most = static_cast<double>(augmentation.shift);
    const double shift = std::floor(uniform(i + 1) * (2 * most + 1)) - most;
    return (1 - side) * uniform(i) + shift * side / static_cast<double>(pixels);
  };
  const View view = {edge(1, size[size.size() - 2]), edge(3, size.back()), side, side};
  return augmentation.flip && uniform(5) < 0.5 ? View{view.top, view.left + side, side, -side} : view;
}

void read_sequence(const Item& item, const ExampleFormat& format, float* out) {
  for (size_t i = 0; const double value : item.source->array->row(item.row)) {
    const size_t feature = i % format.channels;
    out[i] = static_cast<float>((value - format.mean[feature]) / format.deviation[feature]);
    if (!std::isfinite(out[i++]))
      throw Damaged(
          message(item.source->files[0], " cannot be read in row ", item.row, ": a number is not finite"));
  }
}

}  // namespace

std::vector<Field> ExampleFormat::fields() const {
  std::vector<Field> all = {{size, is_sequence() ? DType::f32 : DType::u8}, {{frames()}, DType::f32}};
  all[0].shape.push_back(channels);
  if (!classes.empty()) all.push_back({{std::ssize(classes)}, DType::f32});
  return all;
}

FrameRequest ExampleFormat::request() const {
  if (is_sequence()) return {};
  return {.frames = frames(),
          .height = size[size.size() - 2],
          .width = size.back(),
          .channels = channels,
          .reading = reading,
          .byte_range = byte_range()};
}

void Examples::read(int64_t index, const Example& out) const {
  if (!try_fill(index, format_.request(), out)) pad(out);
}

void Examples::draw(const Draw& which, const Example& out) const {
  constexpr int64_t kMostTries = 64;
  const RandomBits bits = philox(which.seed, which.step, random_site("augmentation"), which.index);
  FrameRequest request = format_.request();
  request.start = bits.uniform(3);
  if (!format_.is_sequence()) request.view = random_view(augmentation_, format_.size, bits);
  request.pan = philox(which.seed, which.step, random_site("pan"), which.index).uniform(0);
  for (int64_t tries = 0; tries < kMostTries; ++tries) {
    const int64_t index =
        shuffled((which.place() + tries) % size(), size(), which.seed, which.place() / size());
    if (try_fill(index, request, out)) return;
  }
  refuse(kMostTries, " training examples in a row cannot be read; restore the data and run again");
}

Batch Examples::batch(int64_t first, int64_t count) const {
  Batch batch = empty_batch(fields(), count, Device::cpu);
  parallel_for(count, 1, [&](int64_t row, int64_t /*end*/) {
    const Example example = example_in(batch, row);
    first + row < size() ? read(first + row, example) : pad(example);
  });
  return batch;
}

bool Examples::try_fill(int64_t index, FrameRequest request, const Example& out) const {
  const Item& item = items_.at(index);
  const int64_t frames = format_.frames();
  int64_t real = 1;
  try {
    if (format_.is_sequence()) {
      read_sequence(item, format_, out[0].data<float>());
    } else {
      request.first = item.first;
      request.end = item.end;
      const std::vector<uint8_t> pixels = read_frames(*item.source, item.row, request);
      const int64_t bytes = out[0].bytes() / frames;
      real = std::ssize(pixels) / bytes;
      for (int64_t i = 0; i < frames; ++i)
        std::memcpy(out[0].data<uint8_t>() + i * bytes, &pixels[std::min(i, real - 1) * bytes], bytes);
    }
  } catch (const InputError& error) {
    const std::scoped_lock lock(mutex_);
    if (damaged_.insert(index).second)
      warn(message(error.what(), ". It is skipped, which makes ", damaged_.size()));
    return false;
  }
  for (int64_t i = 0; i < frames; ++i) out[1].data<float>()[i] = i < real ? 1 : 0;
  if (format_.classes.empty()) return true;
  std::fill_n(out[2].data<float>(), format_.classes.size(), 0);
  for (const int32_t label : item.labels) out[2].data<float>()[label] = 1;
  return true;
}

}  // namespace heed
