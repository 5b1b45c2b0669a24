#include "data/loader.h"

#include <atomic>
#include <csignal>
#include <thread>

#include "core/stream.h"
#include "support/devices.h"

namespace heed::test {
namespace {

using Numbers = std::vector<int64_t>;

// Each example says how it was asked for, twice over.
struct Labels : Dataset {
  int64_t faulty = -2;
  mutable std::atomic<int64_t> calls = 0;
  mutable std::atomic<bool> worker_takes_signals = false;
  std::thread::id owner = std::this_thread::get_id();

  std::vector<Field> fields() const override { return {{{}, DType::i64}, {{2}, DType::i32}}; }
  int64_t size() const override { return 7; }
  void read(int64_t index, const Example& out) const override { label(index, out); }
  void draw(const Draw& which, const Example& out) const override {
    label(which.step * 1000 + which.index, out);
  }
  void pad(const Example& out) const override { label(-1, out); }

  void label(int64_t value, const Example& out) const {
    ++calls;
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
    if (std::this_thread::get_id() != owner && sigismember(&blocked, SIGINT) == 0)
      worker_takes_signals = true;
    require(value != faulty, "example ", value, " is faulty");
    *out[0].data<int64_t>() = value;
    std::fill_n(out[1].data<int32_t>(), 2, value);
  }
};

class DeviceLoaders : public OnEachDevice {};

TEST_P(DeviceLoaders, GiveTheSamePassesWithAnyNumberOfWorkers) {
  for (const int64_t workers : {0, 1, 8}) {
    const Labels data;
    DeviceLoader loader(data, {.examples = 3, .pass_size = 2, .training = true, .first_round = 5}, workers,
                        device());
    const Batch first = loader.next();
    EXPECT_EQ(first[1].to_vector<int32_t>(), (std::vector<int32_t>{5000, 5000, 5001, 5001}));
    for (const Numbers& expected : {Numbers{5002, -1}, {6000, 6001}, {6002, -1}, {7000, 7001}, {7002, -1}}) {
      const Batch& batch = loader.next();
      EXPECT_EQ(batch[0].to_vector<int64_t>(), expected);
      EXPECT_EQ(batch[0].raw(), first[0].raw());
      EXPECT_EQ(batch[0].device(), device());
    }
    EXPECT_FALSE(data.worker_takes_signals);
  }
}

// The passes are logged on the device, so that the host runs ahead of it as it does in training.
TEST_P(DeviceLoaders, SwitchBetweenTrainingAndValidation) {
  constexpr int64_t kSwitches = 200;
  const Stream stream(device());
  const StreamScope scope(stream);
  for (const int64_t workers : {0, 1, 8}) {
    const Labels data;
    DeviceLoader training(data, {.examples = 4, .pass_size = 4, .training = true}, workers, device());
    DeviceLoader validation(data, {.examples = data.size(), .pass_size = 4}, workers, device());
    const Tensor log = Tensor::empty({kSwitches, 3, 4}, DType::i64, device());
    Numbers expected;
    for (int64_t step = 0; step < kSwitches; ++step) {
      for (int pass = 0; pass < 3; ++pass) {
        log.select(0, step).select(0, pass).copy_from((pass == 0 ? training : validation).next()[0]);
      }
      const int64_t base = step * 1000;
      expected.insert(expected.end(), {base, base + 1, base + 2, base + 3, 0, 1, 2, 3, 4, 5, 6, -1});
    }
    EXPECT_EQ(log.to_vector<int64_t>(), expected);
  }
}

TEST_P(DeviceLoaders, AnErrorArrivesWithItsOwnPass) {
  for (const int64_t workers : {0, 1, 8}) {
    Labels data;
    data.faulty = 3001;
    DeviceLoader loader(data, {.examples = 2, .pass_size = 2, .training = true}, workers, device());
    for (int64_t step = 0; step < 20; ++step) {
      if (step == 3) {
        EXPECT_TRUE(is_refused([&] { loader.next(); }, {"example 3001"}));
      } else {
        EXPECT_EQ(loader.next()[0].to_vector<int64_t>(), (Numbers{step * 1000, step * 1000 + 1}));
      }
    }
  }
}

TEST_P(DeviceLoaders, ReadLittleAheadAndStopAtAnyTime) {
  for (int64_t passes = 0; passes < 20; ++passes) {
    const Labels data;
    {
      DeviceLoader loader(data, {.examples = 100'000, .pass_size = 16, .training = true}, 8, device());
      for (int64_t i = 0; i < passes; ++i) loader.next();
      std::this_thread::sleep_for(std::chrono::milliseconds(passes % 2));
    }
    EXPECT_LE(data.calls, (passes + 5) * 16);
  }
}

HEED_ON_EACH_DEVICE(DeviceLoaders);

}  // namespace
}  // namespace heed::test
