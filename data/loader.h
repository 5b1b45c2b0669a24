#pragma once

#include <algorithm>
#include <memory>

#include "data/dataset.h"

namespace heed {

// Which examples fill each pass. A round is a training step or one evaluation: `examples` in passes of
// `pass_size`, the last one padded. Rounds follow each other without end.
struct BatchSchedule {
  int64_t examples = 1;
  int64_t pass_size = 1;
  bool training = false;  // Dataset::draw with the round as its step, or else Dataset::read
  uint64_t seed = 0;
  int64_t first_round = 0;
  int64_t rank = 0;  // of the `ranks` loaders that share each round
  int64_t ranks = 1;

  // This loader's examples of a round. With none, it still delivers one pass, of padding.
  int64_t begin() const { return examples * rank / ranks; }
  int64_t end() const { return examples * (rank + 1) / ranks; }
  int64_t passes() const { return std::max<int64_t>(1, ceil_div(end() - begin(), pass_size)); }
};

// Brings a dataset's passes to a device. Threads read ahead, and copies run beside the kernels.
class DeviceLoader {
 public:
  DeviceLoader(const Dataset& data, const BatchSchedule& schedule, int64_t workers, Device device);
  ~DeviceLoader();

  // The next pass, ready for work that is then queued on the current stream. The tensors are the same ones
  // every time, as a CUDA graph needs. Throws what reading that pass threw.
  const Batch& next();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace heed
