#include "layers/models/vision.h"

#include "kernels/map.h"
#include "layers/ops/gradient.h"

namespace heed {
namespace {

Shape padded_shape(const Patching& p, int64_t batch) {
  Shape shape = {batch};
  for (size_t i = 0; const int64_t patches : p.grid()) {
    shape.push_back((patches - 1) * p.stride[i] + p.patch[i]);
    ++i;
  }
  shape.push_back(p.channels);
  return shape;
}

Tensor without_padding(const Patching& p, Tensor padded) {
  for (int i = 0; i < std::ssize(p.size); ++i) {
    const int64_t before = (padded.size(i + 1) - p.size[i]) / (i == 0 && p.first_frame_alone ? 1 : 2);
    padded = padded.slice(i + 1, before, before + p.size[i]);
  }
  return padded;
}

// As [batch, grid..., patch..., channels]. It does not keep `padded` alive.
Tensor by_patches(const Patching& p, const Tensor& padded) {
  Shape shape = {padded.size(0)}, strides = {padded.stride(0)};
  for (int i = 0; const int64_t patches : p.grid()) {
    shape.push_back(patches);
    strides.push_back(padded.stride(i + 1) * p.stride[i]);
    ++i;
  }
  shape.insert(shape.end(), p.patch.begin(), p.patch.end());
  shape.push_back(p.channels);
  strides.insert(strides.end(), padded.strides().begin() + 1, padded.strides().end());
  return Tensor::borrow(padded.raw(), shape, strides, padded.dtype(), padded.device());
}

// Adds patches to their places, in groups of which no two overlap.
void add_patches(const Patching& p, const Tensor& places, const Tensor& patches, int axis = 0) {
  if (axis == std::ssize(p.size))
    return launch(Map{.op = MapOp::add, .out = places, .a = places, .b = patches});
  const int64_t count = places.size(axis + 1), step = ceil_div(p.patch[axis], p.stride[axis]);
  for (int64_t first = 0; first < std::min(step, count); ++first) {
    const auto group_of = [&](const Tensor& all) {
      Shape shape = all.shape(), strides = all.strides();
      shape[axis + 1] = ceil_div(count - first, step);
      strides[axis + 1] *= step;
      return Tensor::borrow(all.slice(axis + 1, first, count).raw(), shape, strides, all.dtype(),
                            all.device());
    };
    add_patches(p, group_of(places), group_of(patches), axis + 1);
  }
}

}  // namespace

Shape Patching::grid() const {
  Shape patches = size;
  for (size_t i = 0; i < size.size(); ++i) patches[i] = ceil_div(size[i], stride[i]);
  return patches;
}

Tensor Patching::cut(const Tensor& examples, DType dtype) const {
  const auto convert = [](const Tensor& out, const Tensor& in) {
    if (in.dtype() != DType::u8) return copy(out, in);
    launch(Map{.op = MapOp::affine, .out = out, .a = in, .scale = 2.0F / 255, .shift = -1});
  };
  Tensor padded = examples;
  if (const Shape shape = padded_shape(*this, examples.size(0)); shape != examples.shape()) {
    padded = Tensor::zeros(shape, dtype, examples.device());
    convert(without_padding(*this, padded), examples);
  }
  const Tensor view = by_patches(*this, padded);
  const Tensor patches = Tensor::empty(view.shape(), dtype, view.device());
  convert(patches, view);
  return patches.view({examples.size(0), -1, values()});
}

Var Patching::join(const Var& patches) const {
  const Tensor padded =
      Tensor::empty(padded_shape(*this, patches.size(0)), DType::f32, patches.value.device());
  const Tensor places = by_patches(*this, padded), values = reshape(patches.value, places.shape());
  if (patch == stride) {
    copy(places, values);
  } else {
    padded.zero();
    add_patches(*this, places, values);
  }
  return record(without_padding(*this, padded), {patches.grad},
                [*this, dx = patches.grad](const Tensor& dy) { add_gradient(dx, cut(dy, dx->dtype)); });
}

}  // namespace heed
