#include "data/loader.h"

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <utility>

namespace heed {
namespace {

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

}  // namespace

Loader::Loader(const Dataset& data, const BatchSchedule& rounds, int64_t workers,
               const std::vector<Batch>& slots)
    : data_(data), schedule_(rounds), parts_(std::clamp<int64_t>(workers, 1, rounds.pass_size)) {
  for (const Batch& batch : slots) {
    slots_.push_back({.batch = batch, .errors = std::vector<std::exception_ptr>(parts_)});
  }
  const SignalsBlocked blocked;
  for (int64_t i = 0; i < workers; ++i) {
    workers_.emplace_back([this](const std::stop_token& stop) { work(stop); });
  }
}

const Batch& Loader::wait_for(int64_t pass) {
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

void Loader::release_before(int64_t pass) {
  {
    const std::scoped_lock lock(mutex_);
    passes_released_ = std::max(passes_released_, pass);
  }
  slot_freed_.notify_all();
}

void Loader::fill(int64_t pass, int64_t part) {
  const Batch& batch = slot_of(pass).batch;
  const int64_t round = schedule_.first_round + pass / schedule_.passes();
  const int64_t first = schedule_.begin() + pass % schedule_.passes() * schedule_.pass_size;
  for (int64_t row = part * schedule_.pass_size / parts_; row < (part + 1) * schedule_.pass_size / parts_;
       ++row) {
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

void Loader::work(const std::stop_token& stop) {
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

}  // namespace heed
