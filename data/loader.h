#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "data/device_loader.h"

namespace heed {

// Fills a ring of CPU batches with consecutive passes. The workers share each pass, so their number
// does not multiply the memory. With no workers, wait_for reads in place.
class Loader {
 public:
  Loader(const Dataset& data, const BatchSchedule& rounds, int64_t workers, const std::vector<Batch>& slots);

  // Passes are asked for in order, from 0. Throws what reading this one threw.
  const Batch& wait_for(int64_t pass);
  // Lets the workers overwrite the slots of earlier passes.
  void release_before(int64_t pass);

 private:
  struct Slot {
    Batch batch;
    int64_t parts_done = 0;
    std::vector<std::exception_ptr> errors;  // by part
  };

  Slot& slot_of(int64_t pass) { return slots_[pass % std::ssize(slots_)]; }
  void fill(int64_t pass, int64_t part);
  void work(const std::stop_token& stop);

  const Dataset& data_;
  BatchSchedule schedule_;
  int64_t parts_;  // of a pass
  std::vector<Slot> slots_;

  std::mutex mutex_;
  std::condition_variable_any slot_freed_;
  std::condition_variable slot_filled_;
  int64_t parts_claimed_ = 0;
  int64_t passes_released_ = 0;
  std::vector<std::jthread> workers_;  // last, so that they stop before the rest is destroyed
};

}  // namespace heed
