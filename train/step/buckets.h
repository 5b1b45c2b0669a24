#pragma once

#include <functional>
#include <map>
#include <vector>

#include "core/stream.h"
#include "layers/parameters.h"
#include "train/ranks/process_group.h"

namespace heed {

// A stretch of the flat buffers that one collective moves. It may begin and end inside a parameter.
struct Bucket {
  int64_t begin, end;

  Tensor of(const Tensor& buffer) const { return buffer.slice(0, begin, end); }
};

// Covers a buffer whose length is a multiple of kDecayGroup for each rank with buckets that are so too.
std::vector<Bucket> cut_buckets(int64_t length, int ranks);

// Sums the ranks' gradients on a second stream, each bucket as soon as backward has finished with it.
//
// Every pass launches the same kernels, so the first shows when that is, whatever the model: it counts the
// additions to parameters' gradients, notes each parameter's last one, and sends all buckets at its end.
class Reducer {
 public:
  // With `scatters`, a rank gets only its own part of each bucket. `totals` are summed along with the first.
  Reducer(ProcessGroup group, const Parameters& parameters, bool scatters, std::vector<Tensor> totals);

  // Runs a step's last pass. What the current stream is given after it sees the sums.
  void reduce_during(const std::function<void()>& pass);

 private:
  static constexpr int64_t kAtTheEnd = INT64_MAX;

  struct Use {
    Bucket extent;
    int64_t last_addition = kAtTheEnd;
  };
  struct Turn {
    Bucket bucket;
    int64_t after_addition = kAtTheEnd;
  };

  void note_addition(const Tensor& gradient);
  void send_due(int64_t additions);
  void plan_turns();

  ProcessGroup group_;
  Tensor gradients_;
  bool scatters_;
  std::vector<Tensor> totals_;
  Stream stream_;
  Event forked_, joined_;
  std::map<const void*, Use> uses_;  // by the address of a parameter's gradient
  std::vector<Turn> turns_;          // in the same order on every rank
  bool is_planned_ = false;
  int64_t additions_ = 0;  // in this pass
  size_t sent_ = 0;
};

}  // namespace heed
