// On a GPU a pass goes from a pinned slot to a staging buffer on the feed's own stream, while the pass
// before it is being computed, and from there to the fixed tensors on the caller's stream.
#include "data/device_loader.h"

#include "core/allocator.h"
#include "core/log.h"
#include "core/stream.h"
#include "data/loader.h"

namespace heed {
namespace {

// The host waits for an upload only when this many have been queued, so a GPU always has passes in hand.
constexpr int64_t kUploadsInFlight = 3;
constexpr int64_t kPassesAhead = 2;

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

  State(const Dataset& data, const BatchSchedule& rounds, int64_t workers, Device where)
      : device(where),
        uploads(where),
        staging_free(where),
        loader(data, rounds, workers, make_slots(data, rounds.pass_size, workers, where)) {
    if (device == Device::cuda || workers > 0) fixed = empty_batch(data.fields(), rounds.pass_size, device);
    if (device == Device::cpu) return;
    staging = empty_batch(data.fields(), rounds.pass_size, device);
    for (int64_t i = 0; i < kUploadsInFlight; ++i) uploaded.emplace_back(device);
    // A pool may have handed out a block that queued kernels still use.
    staging_free.record();
  }

  const Batch& next_on_cpu(int64_t pass) {
    loader.release_before(pass);
    const Batch& slot = loader.wait_for(pass);
    copy(fixed, slot);
    return fixed.empty() ? slot : fixed;
  }

  const Batch& next_on_gpu(int64_t pass) {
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
};

DeviceLoader::DeviceLoader(const Dataset& data, const BatchSchedule& rounds, int64_t workers, Device device) {
  require(rounds.examples > 0 && rounds.pass_size > 0 && workers >= 0, "feed: cannot read ", rounds.examples,
          " examples in passes of ", rounds.pass_size, " with ", workers, " workers");
  require(!is_dry_run(), "feed: a dry run has no memory to read into");
  state_ = std::make_unique<State>(data, rounds, workers, device);
}

DeviceLoader::~DeviceLoader() {
  try {
    state_->staging_free.synchronize();  // the buffers must outlive their copies
  } catch (const Error& error) {
    warn(error.what());
  }
}

const Batch& DeviceLoader::next() {
  const int64_t pass = state_->passes++;
  return state_->device == Device::cpu ? state_->next_on_cpu(pass) : state_->next_on_gpu(pass);
}

}  // namespace heed
