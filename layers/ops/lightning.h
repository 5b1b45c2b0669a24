#pragma once

#include "kernels/attention/linear/lightning.h"
#include "layers/ops/attention.h"

namespace heed {

// What the op takes besides a LightningCall. A tensor here replaces the call's, and gets a gradient.
struct LightningExtras {
  Var slopes, initial_state;
  bool return_state = false;
  Var log_decay;
};

struct LightningResult {
  Var out;    // [batch, heads, queries, value size], laid out as flash_attention's
  Var state;  // if it was asked for
};

// The q, k and v of `options` are ignored.
LightningResult lightning_attention(const Heads& heads, const LightningCall& options,
                                    const LightningExtras& extras = {});

}  // namespace heed
