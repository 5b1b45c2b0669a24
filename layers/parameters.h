#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <set>
#include <string>

#include "core/tape.h"

namespace heed {

// How a parameter starts: normally distributed, or constant if the deviation is 0.
struct Init {
  float mean = 0;
  float deviation = 0;
  // If set, it gives each element's start instead, and weight decay, which would erase that, does not apply.
  std::function<float(int64_t index)> pattern;
};

// A model's parameters, side by side in flat buffers. Layers declare theirs, then allocate() lays them out.
class Parameters {
 public:
  // The result stays valid, and gets its value from allocate(). Matrices take weight decay.
  const Var& add(const std::string& name, const Shape& shape, Init init);
  // Values that are neither trained nor saved. allocate() moves them to the device, as no pass may.
  const Tensor& add_constant(Tensor values) { return constants_.emplace_back(std::move(values)); }

  // Starting values follow from the seed and each name, so other layers do not change them. Without a
  // seed they are 0, which saves the time of drawing weights that are about to be loaded.
  // The buffers are padded, so that they can be cut into `parts` equal ones of whole decay groups.
  void allocate(Device device, DType dtype, std::optional<uint64_t> seed, int64_t parts = 1);
  void allocate_gradients();
  void refresh_working_copy() const;  // after the master weights were written

  int64_t count() const;
  const Tensor& master() const { return master_; }        // fp32
  const Tensor& working() const { return working_; }      // what layers compute with; `master` itself in fp32
  const Tensor& gradients() const { return gradients_; }  // fp32
  Tensor decay_flags() const;                             // uint8, as kernels/adamw.h takes them

  // Each parameter's part of a buffer that is laid out like these, under `prefix` and its name.
  NamedTensors views(const Tensor& buffer, const std::string& prefix = "") const;

 private:
  struct Entry {
    std::string name;
    Shape shape;
    Init init;
    int64_t offset;
    Var var;

    Tensor part_of(const Tensor& buffer) const;
  };

  std::deque<Entry> entries_;
  std::deque<Tensor> constants_;
  std::set<std::string> names_;
  int64_t length_ = 0;
  Tensor master_, working_, gradients_;
};

}  // namespace heed
