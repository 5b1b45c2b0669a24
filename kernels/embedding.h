// Rows of a table by index. An index outside the table reads as zeros and has no gradient.
#pragma once

#include "kernels/launch.h"

namespace heed {

struct Embed {
  Tensor out;    // [count, width]
  Tensor table;  // [entries, width]
  Tensor ids;    // int32 [count]

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({out, out})}; }
};

// Uses no atomics: rows with the same id are added in a fixed order.
struct EmbedBackward {
  Tensor d_table;  // fp32; added to
  Tensor d_out;
  Tensor ids;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({d_out, d_out})}; }
};

}  // namespace heed
