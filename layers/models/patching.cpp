#include "layers/models/vision.h"

#include "kernels/map.h"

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

Tensor Patching::join(const Tensor& patches) const {
  const Tensor padded = Tensor::empty(padded_shape(*this, patches.size(0)), DType::u8, patches.device());
  const Tensor view = by_patches(*this, padded);
  const Tensor clamped = Tensor::empty(view.shape(), DType::f32, view.device());
  launch(Map{.op = MapOp::clamp, .out = clamped, .a = patches.view(view.shape())});
  launch(Map{.op = MapOp::affine, .out = view, .a = clamped, .scale = 127.5F, .shift = 128});  // truncates
  return contiguous(without_padding(*this, padded));
}

}  // namespace heed
