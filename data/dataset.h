// What a task's data is made of: splits, examples, and the order in which training draws them.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

#include "core/random.h"
#include "core/tensor.h"

namespace heed {

// The version of the rules by which data is read, split and ordered. A run keeps the one that it began with.
inline constexpr int64_t kDataRules = 2;

enum class Split : uint8_t { train, validation, test };
inline constexpr std::array kSplits = {Split::train, Split::validation, Split::test};

inline const char* name_of(Split split) {
  return split == Split::train ? "train" : split == Split::validation ? "validation" : "test";
}

// The setting that says where a split comes from.
inline const char* key_of(Split split) {
  return split == Split::train ? "data.path" : split == Split::validation ? "data.validation" : "data.test";
}

template <class T>
struct BySplit {
  T train, validation, test;

  T& operator[](Split split) {
    return split == Split::train ? train : split == Split::test ? test : validation;
  }
  const T& operator[](Split split) const { return const_cast<BySplit&>(*this)[split]; }
};

// What is remembered of a file, to notice that the data has changed.
struct FileStamp {
  Split split;  // whose setting found it
  std::string name;
  int64_t size;
  uint32_t checksum;
};

// One tensor of an example, such as its tokens or its label.
struct Field {
  Shape shape;
  DType dtype;
};

// A tensor for each field: of one example, or with a leading axis for the examples of a pass.
using Example = std::vector<Tensor>;
using Batch = std::vector<Tensor>;

inline Batch empty_batch(const std::vector<Field>& fields, int64_t examples, Device device,
                         Tensor (*allocate)(const Shape&, DType, Device) = Tensor::empty) {
  Batch batch;
  for (auto [shape, dtype] : fields) {
    shape.insert(shape.begin(), examples);
    batch.push_back(allocate(shape, dtype, device));
  }
  return batch;
}

// Views of one row.
inline Example example_in(Batch batch, int64_t row) {
  for (Tensor& field : batch) field = field.select(0, row);
  return batch;
}

// A seeded order of [0, count) that needs no table: a Feistel network, applied until it lands in the range.
inline int64_t shuffled(uint64_t place, uint64_t count, uint64_t seed, uint32_t epoch) {
  const auto half = static_cast<int>(std::bit_width(count - 1) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half) - 1;
  do {
    for (uint32_t round = 0; round < 6; ++round) {
      const uint64_t noise = philox(seed, epoch, random_site("order") + round, place & mask).word[0];
      place = (place & mask) << half | ((place >> half ^ noise) & mask);
    }
  } while (place >= count);
  return static_cast<int64_t>(place);
}

// Names a training example. Nothing else may decide its content, so workers keep no state.
struct Draw {
  uint64_t seed;
  int64_t step;   // from 0
  int64_t index;  // within the batch
  int64_t batch;  // examples in a step

  int64_t place() const { return step * batch + index; }  // among all that the run draws
};

// One split of a task's data. Loader threads call it at the same time, to fill CPU tensors.
class Dataset {
 public:
  virtual ~Dataset() = default;
  virtual std::vector<Field> fields() const = 0;

  // The examples that cover the split exactly once: one evaluation, or one epoch.
  virtual int64_t size() const = 0;
  virtual void read(int64_t index, const Example& out) const = 0;

  // A training example. By default each epoch reads all of them, in a new order.
  virtual void draw(const Draw& which, const Example& out) const {
    read(shuffled(which.place() % size(), size(), which.seed, which.place() / size()), out);
  }

  // An example of weight 0, which fills a short pass and adds nothing to any loss or count.
  virtual void pad(const Example& out) const {
    for (const Tensor& field : out) std::memset(field.raw(), 0, field.bytes());
  }
};

}  // namespace heed
