#pragma once

#include "core/tensor.h"

namespace heed {

// How examples of [size..., channels] are cut into patches. An axis has ⌈size / stride⌉ of them, and is
// padded with zeros, mid-grey in an image, at both ends to hold them.
struct Patching {
  Shape size, patch, stride;
  int64_t channels;
  bool first_frame_alone = false;  // all the padding of the first axis goes before it

  Shape grid() const;
  int64_t values() const { return count_of(patch) * channels; }  // in a patch

  // From contiguous [batch, size..., channels] to [batch, patches, values]. Bytes come to span -1 to 1.
  Tensor cut(const Tensor& examples, DType dtype) const;
  // The way back to bytes, for patches that do not overlap.
  Tensor join(const Tensor& patches) const;
};

}  // namespace heed
