#pragma once

#include <functional>
#include <map>
#include <vector>

#include "core/stream.h"
#include "layers/parameters.h"
#include "train/ranks/process_group.h"

namespace heed {

// A stretch of the flat buffers.
struct Extent {
  int64_t begin = 0, end = 0;

  int64_t size() const { return end - begin; }
  bool overlaps(const Extent& other) const { return begin < other.end && other.begin < end; }
  Tensor of(const Tensor& buffer) const { return buffer.slice(0, begin, end); }
};

// What one collective moves. With a sharded optimizer, each rank owns a part of it, which may be empty.
struct Bucket : Extent {
  std::vector<Extent> parts;  // by rank

  std::vector<Tensor> parts_of(const Tensor& buffer) const;
};

// Covers `length` elements with buckets of `owners` parts, last first, so that each owner gets about as many.
// Every cut lies at a multiple of kDecayGroup, and none inside an extent of `whole`.
std::vector<Bucket> cut_buckets(int64_t length, int owners, const std::vector<Extent>& whole = {});

// Sums the ranks' gradients on a second stream, each bucket as soon as backward has finished with it.
//
// Every pass launches the same kernels, so the first shows when that is, whatever the model: it counts the
// additions to parameters' gradients, notes each parameter's last one, and sends all buckets at its end.
class Reducer {
 public:
  // Of a bucket with several parts, a rank gets only its own. `totals` are summed with the first bucket.
  Reducer(ProcessGroup group, const Parameters& parameters, const std::vector<Bucket>& buckets,
          std::vector<Tensor> totals);

  // Runs a step's last pass. What the current stream is given after it sees the sums.
  void reduce_during(const std::function<void()>& pass);

 private:
  static constexpr int64_t kAtTheEnd = INT64_MAX;

  struct Use {
    Extent extent;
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
