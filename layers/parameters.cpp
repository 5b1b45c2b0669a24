#include "layers/parameters.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/allocator.h"
#include "core/stream.h"
#include "kernels/adamw.h"
#include "kernels/generate.h"
#include "kernels/map.h"

namespace heed {
namespace {

void initialize(const Tensor& out, const Parameter& parameter, uint64_t seed) {
  const Init& init = parameter.init;
  if (out.dtype() != DType::f32) {
    if (is_dry_run()) return;
    Pool passing;  // The run's own pool would keep these blocks for good.
    const AllocatorScope scope(passing);
    const Tensor exact = Tensor::empty(out.shape(), DType::f32, out.device());
    initialize(exact, parameter, seed);
    return copy(out, exact);
  }
  if (!init.pattern)
    return launch(Generate{out, Normal{seed, random_site(parameter.name), init.mean, init.deviation}});
  if (is_dry_run()) return;
  std::vector<float> values(out.count());
  for (int64_t i = 0; i < out.count(); ++i) values[i] = init.pattern(i);
  out.copy_from(Tensor::borrow(values.data(), out.shape(), out.strides(), DType::f32, Device::cpu));
  synchronize(out.device());
}

}  // namespace

const Var& Parameters::add(const std::string& name, const Shape& shape, Init init, std::optional<Role> role) {
  require(!working_, "parameter ", name, " was added after the others were allocated");
  require(names_.insert(name).second, "two parameters are named ", name);
  const Role usual = shape.size() >= 2 && !init.pattern ? Role::matrix : Role::vector;
  return all_.emplace_back(Parameter{name, shape, std::move(init), role.value_or(usual)}).var;
}

void Parameters::mark_stacked(const std::string& name, const Shape& rows) {
  const auto parameter = std::ranges::find(all_, name, &Parameter::name);
  require(parameter != all_.end() && std::reduce(rows.begin(), rows.end()) == parameter->shape.at(0),
          "no parameter ", name, " stacks matrices of ", rows, " rows");
  parameter->stacked_rows = rows;
}

void Parameters::freeze(const std::function<bool(const Parameter&)>& which) {
  require(!working_, "parameters were frozen after they were allocated");
  for (Parameter& parameter : all_) parameter.is_frozen |= which(parameter);
}

void Parameters::allocate(Device device, DType dtype, std::optional<uint64_t> seed) {
  // Whole decay groups also keep each parameter aligned for vector loads.
  const auto lay_out = [this](bool frozen, int64_t end) {
    for (Parameter& parameter : all_) {
      if (parameter.is_frozen != frozen) continue;
      parameter.offset = end;
      end = round_up(parameter.end(), kDecayGroup);
    }
    return end;
  };
  const int64_t trained = lay_out(false, 0);
  working_ = Tensor::zeros({lay_out(true, trained)}, dtype, device);
  master_ =
      dtype == DType::f32 ? working_.slice(0, 0, trained) : Tensor::zeros({trained}, DType::f32, device);
  for (Parameter& parameter : all_) {
    parameter.var = parameter.part_of(working_);
    if (seed) initialize(parameter.part_of(parameter.is_frozen ? working_ : master_), parameter, *seed);
  }
  for (Tensor& constant : constants_) constant = constant.to(device);
  refresh_working_copy();
}

void Parameters::allocate_gradients(bool gives_up_master) {
  gradients_ = gives_up_master && working_.dtype() != DType::f32
                   ? std::exchange(master_, {})
                   : Tensor::zeros(master_.shape(), DType::f32, master_.device());
  for (Parameter& parameter : all_) {
    if (parameter.is_frozen) continue;
    parameter.var = Var::with_gradient(parameter.var.value);
    parameter.var.grad->sum = parameter.part_of(gradients_);
    parameter.var.grad->is_fixed = true;
  }
}

void Parameters::refresh_working_copy() const {
  if (master_ && working_.dtype() != DType::f32) copy(working_.slice(0, 0, master_.count()), master_);
}

int64_t Parameters::count() const {
  int64_t total = 0;
  for (const Parameter& parameter : all_) total += count_of(parameter.shape);
  return total;
}

Tensor Parameters::decay_flags() const {
  const int64_t trained = (master_ ? master_ : gradients_).count();
  Tensor flags = Tensor::zeros({trained / kDecayGroup}, DType::u8, working_.device());
  for (const Parameter& parameter : all_) {
    if (!parameter.decays() || parameter.is_frozen) continue;
    fill(flags.slice(0, parameter.offset / kDecayGroup, ceil_div(parameter.end(), kDecayGroup)),
         static_cast<uint8_t>(parameter.role));
  }
  return flags;
}

NamedTensors Parameters::views(const Tensor& buffer, const std::string& prefix) const {
  NamedTensors named;
  for (const Parameter& parameter : all_) {
    if (parameter.end() <= buffer.count()) named[prefix + parameter.name] = parameter.part_of(buffer);
  }
  return named;
}

NamedTensors Parameters::weights() const {
  NamedTensors named = master_ ? views(master_) : NamedTensors();
  named.merge(views(working_));
  return named;
}

}  // namespace heed
