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
  // If set, it gives each element's start instead. The role is then a vector, which weight decay spares.
  std::function<float(int64_t index)> pattern;
};

// What a parameter is for, by which an optimizer may choose its rule or its rate.
enum class Role : uint8_t {
  vector,     // gains, biases and tables of scalars, which alone take no weight decay
  matrix,     // a hidden layer's weight
  embedding,  // a table of vectors, or the layer that reads the model's input
  output,     // the layer that gives the model's result
};

struct Parameter {
  std::string name;
  Shape shape;
  Init init;
  Role role;
  bool is_frozen = false;
  int64_t offset = 0;  // in the flat buffers
  Var var;
  Shape stacked_rows;  // if it holds several matrices, as q, k and v, the rows of each

  int64_t end() const { return offset + count_of(shape); }
  bool decays() const { return role != Role::vector; }
  Tensor part_of(const Tensor& buffer) const { return buffer.slice(0, offset, end()).view(shape); }
};

// A model's parameters, side by side in flat buffers. Layers declare theirs, then allocate() lays them out,
// each at a multiple of kDecayGroup. Frozen ones come last and lie only in the working buffer, so they have
// no master weight, no gradient and no optimizer state.
class Parameters {
 public:
  // The result stays valid, and gets its value from allocate(). Without a role, a parameter is a matrix if it
  // has several axes and starts without a pattern, and else a vector.
  const Var& add(const std::string& name, const Shape& shape, Init init, std::optional<Role> role = {});
  // Values that are neither trained nor saved. allocate() moves them to the device, as no pass may.
  const Tensor& add_constant(Tensor values) { return constants_.emplace_back(std::move(values)); }
  void mark_stacked(const std::string& name, const Shape& rows);    // see Parameter::stacked_rows
  void freeze(const std::function<bool(const Parameter&)>& which);  // before allocate()

  // Starting values follow from the seed and each name, so other layers do not change them. Without a
  // seed they are 0, which saves the time of drawing weights that are about to be loaded.
  void allocate(Device device, DType dtype, std::optional<uint64_t> seed);
  // With `gives_up_master`, and in 16 bits, the master weights' buffer becomes the gradients', and master()
  // undefined. Whoever keeps them from then on takes them from there, and clears it.
  void allocate_gradients(bool gives_up_master = false);
  void refresh_working_copy() const;  // after the master weights were written

  const std::deque<Parameter>& all() const { return all_; }
  int64_t count() const;
  const Tensor& master() const { return master_; }    // fp32
  const Tensor& working() const { return working_; }  // what layers compute with; in fp32 it holds `master`
  const Tensor& gradients() const { return gradients_; }  // fp32
  Tensor decay_flags() const;  // uint8, as kernels/adamw.h takes them: each group's Role

  // The part that each parameter has in a buffer that is laid out like these, under `prefix` and its name.
  NamedTensors views(const Tensor& buffer, const std::string& prefix = "") const;
  NamedTensors weights() const;  // each parameter's most exact copy here

 private:
  std::deque<Parameter> all_;
  std::deque<Tensor> constants_;
  std::set<std::string> names_;
  Tensor master_, working_, gradients_;
};

}  // namespace heed
