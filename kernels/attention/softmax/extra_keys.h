// Memory keys and sinks: a few keys that every query sees, of which a sink is a score with no value. No tier
// knows of them. One pass merges them into a tier's out and lse. Given those, a tier's backward is right for
// the other keys, and a second pass adds the rest.
#pragma once

#include "kernels/attention/softmax/attention.h"

namespace heed::flash {

// Follows a tier's forward. `out` may be fp32 whatever q is.
void merge_extra_keys(const AttentionForward& forward);
// Follows a tier's backward. It adds to dq, and writes the gradients of the extra keys.
void differentiate_extra_keys(const AttentionBackward& backward);

// The two as kernels of their own, to follow another family's. Of k and v, only the shapes count.
struct MergeExtraKeys {
  AttentionForward forward;

  Device check() const { return forward.check(); }
  void cpu() const { merge_extra_keys(forward); }
  void cuda() const { merge_extra_keys(forward); }
  Cost cost() const { return {.bytes = traffic({forward.out, forward.out, forward.call.q})}; }
};

struct DifferentiateExtraKeys {
  AttentionBackward backward;

  Device check() const { return backward.check(); }
  void cpu() const { differentiate_extra_keys(backward); }
  void cuda() const { differentiate_extra_keys(backward); }
  Cost cost() const {
    return {.bytes = traffic({backward.dq, backward.dq, backward.d_out, backward.out, backward.call.q})};
  }
};

// Each head's rows are dealt to `parts` tasks, whose sums are then added in order. All are contiguous fp32.
struct ExtraKeySums {
  int parts;
  float* keys;    // [H, parts, E, D]
  float* values;  // [H, parts, E, Dv]
  float* sinks;   // [H, parts]
};

// extra_keys.cu
int extra_key_parts(const AttentionCall& call);
void start_merge(const AttentionForward& forward);
void start_extra_gradients(const AttentionBackward& backward, const ExtraKeySums& sums);

}  // namespace heed::flash
