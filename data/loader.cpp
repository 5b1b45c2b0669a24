// Threads read passes into a ring of slots.
// On a GPU a pass goes from a pinned slot to a staging buffer on the loader's own stream, while the pass
// before it is being computed, and from there to the fixed tensors on the caller's stream.
#include "data/loader.h"

#include <pthread.h>

#include <condition_variable>
#include <csignal>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "core/allocator.h"
#include "core/log.h"
#include "core/stream.h"

namespace heed {
namespace {

// The host waits for an upload only when this many have been queued, so a GPU always has passes in hand.
constexpr int64_t kUploadsInFlight = 3;
constexpr int64_t kPassesAhead = 2;

// Threads started meanwhile inherit the mask, which leaves Ctrl-C to the main thread. Faults stay
// unblocked: a blocked one kills the process without calling its handler.
class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGBUS, SIGSEGV, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_BLOCK, &blocked, &previous_);
  }
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;

 private:
  sigset_t previous_{};
};

// Fills a ring of CPU batches with consecutive passes. The workers share each pass, so their number
// does not multiply the memory. With no workers, wait_for reads in place.
class Loader {
 public:
  Loader(const Dataset& data, const BatchSchedule& schedule, int64_t workers, const std::vector<Batch>& slots)
      : data_(data), schedule_(schedule), parts_(std::clamp<int64_t>(workers, 1, schedule.pass_size)) {
    for (const Batch& batch : slots) {
      slots_.push_back({.batch = batch, .errors = std::vector<std::exception_ptr>(parts_)});
    }
    const SignalsBlocked blocked;
    for (int64_t i = 0; i < workers; ++i) {
      workers_.emplace_back([this](const std::stop_token& stop) { work(stop); });
    }
  }

  // Passes are asked for in order, from 0. Throws what reading this one threw.
  const Batch& wait_for(int64_t pass) {
    Slot& slot = slot_of(pass);
    if (workers_.empty()) {
      fill(pass, 0);
      return slot.batch;
    }
    std::unique_lock lock(mutex_);
    slot_filled_.wait(lock, [&] { return slot.parts_done == parts_; });
    slot.parts_done = 0;
    for (const std::exception_ptr& error : slot.errors) {
      if (error) std::rethrow_exception(error);
    }
    return slot.batch;
  }

  // Lets the workers overwrite the slots of earlier passes.
  void release_before(int64_t pass) {
    {
      const std::scoped_lock lock(mutex_);
      passes_released_ = std::max(passes_released_, pass);
    }
    slot_freed_.notify_all();
  }

 private:
  struct Slot {
    Batch batch;
    int64_t parts_done = 0;
    std::vector<std::exception_ptr> errors;  // by part
  };

  Slot& slot_of(int64_t pass) { return slots_[pass % std::ssize(slots_)]; }

  void fill(int64_t pass, int64_t part) {
    const Batch& batch = slot_of(pass).batch;
    const int64_t round = schedule_.first_round + pass / schedule_.passes();
    const int64_t first = schedule_.begin() + pass % schedule_.passes() * schedule_.pass_size;
    const int64_t rows = schedule_.pass_size;
    for (int64_t row = part * rows / parts_; row < (part + 1) * rows / parts_; ++row) {
      const Example example = example_in(batch, row);
      const int64_t index = first + row;
      if (index >= schedule_.end()) {
        data_.pad(example);
      } else if (schedule_.training) {
        data_.draw({.seed = schedule_.seed, .step = round, .index = index, .batch = schedule_.examples},
                   example);
      } else {
        data_.read(index, example);
      }
    }
  }

  void work(const std::stop_token& stop) {
    const auto has_work = [&] { return parts_claimed_ / parts_ < passes_released_ + std::ssize(slots_); };
    std::unique_lock lock(mutex_);
    while (slot_freed_.wait(lock, stop, has_work) && !stop.stop_requested()) {
      const int64_t pass = parts_claimed_ / parts_;
      const int64_t part = parts_claimed_++ % parts_;
      std::exception_ptr error;
      lock.unlock();
      try {
        fill(pass, part);
      } catch (...) {
        error = std::current_exception();
      }
      lock.lock();
      Slot& slot = slot_of(pass);
      slot.errors[part] = std::move(error);
      if (++slot.parts_done == parts_) slot_filled_.notify_one();
    }
  }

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

std::vector<Batch> make_slots(const Dataset& data, int64_t pass_size, int64_t workers, Device device) {
  const int64_t in_use = device == Device::cuda ? kUploadsInFlight : 1;
  const int64_t ahead = workers == 0 ? 0 : kPassesAhead + workers / pass_size;
  std::vector<Batch> slots(in_use + ahead);
  for (Batch& slot : slots) slot = empty_batch(data.fields(), pass_size, device, Tensor::pinned);
  return slots;
}

void copy(const Batch& to, const Batch& from) {
  for (size_t i = 0; i < to.size(); ++i) to[i].copy_from(from[i]);
}

}  // namespace

struct DeviceLoader::State {
  Device device;
  Batch fixed;  // empty on the CPU with no workers, where the only slot serves
  Batch staging;
  Stream uploads;
  std::vector<Event> uploaded;  // a ring
  Event staging_free;
  Loader loader;
  int64_t passes = 0;

  State(const Dataset& data, const BatchSchedule& schedule, int64_t workers, Device where)
      : device(where),
        uploads(where),
        staging_free(where),
        loader(data, schedule, workers, make_slots(data, schedule.pass_size, workers, where)) {
    if (device == Device::cuda || workers > 0) fixed = empty_batch(data.fields(), schedule.pass_size, device);
    if (device == Device::cpu) return;
    staging = empty_batch(data.fields(), schedule.pass_size, device);
    for (int64_t i = 0; i < kUploadsInFlight; ++i) uploaded.emplace_back(device);
    // A pool may have handed out a block that queued kernels still use.
    staging_free.record();
  }
};

DeviceLoader::DeviceLoader(const Dataset& data, const BatchSchedule& schedule, int64_t workers,
                           Device device) {
  require(schedule.examples > 0 && schedule.pass_size > 0 && workers >= 0, "loader: cannot read ",
          schedule.examples, " examples in passes of ", schedule.pass_size, " with ", workers, " workers");
  require(!is_dry_run(), "loader: a dry run has no memory to read into");
  state_ = std::make_unique<State>(data, schedule, workers, device);
}

DeviceLoader::~DeviceLoader() {
  try {
    state_->staging_free.synchronize();  // the buffers must outlive their copies
  } catch (const Error& error) {
    warn(error.what());
  }
}

const Batch& DeviceLoader::next() {
  auto& [device, fixed, staging, uploads, uploaded, staging_free, loader, passes] = *state_;
  const int64_t pass = passes++;
  if (device == Device::cpu) {
    loader.release_before(pass);
    const Batch& slot = loader.wait_for(pass);
    copy(fixed, slot);
    return fixed.empty() ? slot : fixed;
  }
  Event& upload = uploaded[pass % kUploadsInFlight];
  upload.synchronize();
  loader.release_before(pass - kUploadsInFlight + 1);
  const Batch& slot = loader.wait_for(pass);
  {
    const StreamScope scope(uploads);
    staging_free.wait();
    copy(staging, slot);
    upload.record();
  }
  upload.wait();
  copy(fixed, staging);
  staging_free.record();
  return fixed;
}

}  // namespace heed
