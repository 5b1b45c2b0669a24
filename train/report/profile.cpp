#include "train/report/report.h"

#include <cxxabi.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <memory>
#include <utility>

#include "core/stream.h"
#include "kernels/generate.h"
#include "kernels/map.h"
#include "kernels/matmul.h"
#include "train/config/types.h"
#include "train/report/page.h"
#include "train/step/engine.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#else
#define nvtxRangePushA(name) static_cast<void>(name)
#define nvtxRangePop()
#endif

namespace heed {
namespace {

constexpr int kWarmSteps = 3;  // on a GPU: fp8's first scales, the libraries' plans, and the graph
constexpr int kTimedSteps = 3;

// What the device does in a millisecond, at best.
struct Peak {
  double flops, bytes;
};

double fastest_of_five(Device device, const std::function<void()>& work) {
  double fastest = INFINITY;
  Event start(device), end(device);
  for (int i = 0; i < 5; ++i) {
    start.record();
    work();
    end.record();
    end.synchronize();
    fastest = std::min(fastest, end.milliseconds_since(start));
  }
  return fastest;
}

// By a large matmul, and by the faster of a copy and a sum of tensors that are larger than the caches.
Peak measure_peak(const Hardware& hardware) {
  const Device device = hardware.device;
  numerics() = hardware.numerics;
  Pool pool;
  const AllocatorScope scope(pool);
  const int64_t side = device == Device::cuda ? 8192 : 1024;
  const int64_t count = int64_t{1} << (device == Device::cuda ? 26 : 24);
  // A GPU multiplies zeros at a higher clock than real numbers.
  const Tensor a = cast(generate({side, side}, device, Normal{0, 0, 0, 1}), hardware.dtype);
  const Tensor product = empty_like(a);
  const Tensor x = full({count}, 0, DType::f32, device), y = full({count}, 0, DType::f32, device);
  const double multiplying = fastest_of_five(device, [&] { launch(Matmul{product, a, a}); });
  const double adding =
      fastest_of_five(device, [&] { launch(Map{.op = MapOp::add, .out = y, .a = x, .b = y}); });
  const double copying = fastest_of_five(device, [&] { y.copy_from(x); });
  return {2 * std::pow(static_cast<double>(side), 3) / multiplying,
          static_cast<double>(x.bytes()) * std::max(3 / adding, 2 / copying)};
}

// Without its namespace.
std::string name_of(const std::type_info& type) {
  const std::unique_ptr<char, void (*)(void*)> spelled(
      abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), std::free);
  const std::string name = spelled ? spelled.get() : type.name();
  return name.substr(name.rfind(':') + 1);
}

struct Launch {
  std::string name;
  Cost cost;
  Event start, end;
  int64_t allocated = 0;
};

// Notes this thread's launches while it lives. One inside another counts as part of the outer one.
class Recorder : public Watcher {
 public:
  explicit Recorder(Device device) : device_(device) { current_watcher() = this; }
  ~Recorder() override { current_watcher() = nullptr; }

  void begin(const std::type_info& kernel, const Cost& cost) override {
    if (depth_++ > 0) return;
    launches.push_back({name_of(kernel) + cost.suffix, cost, Event(device_), Event(device_)});
    nvtxRangePushA(launches.back().name.c_str());
    launches.back().start.record();
  }

  void end() override {
    if (--depth_ > 0) return;
    launches.back().end.record();
    nvtxRangePop();
    // Its results are allocated before it begins, and its scratch before it ends.
    launches.back().allocated = std::exchange(allocated_, 0);
  }

  void allocated(int64_t bytes) override { allocated_ += bytes; }

  std::vector<Launch> launches;

 private:
  Device device_;
  int depth_ = 0;
  int64_t allocated_ = 0;
};

// The means over the timed steps.
struct Totals {
  std::string name;
  double calls = 0, milliseconds = 0, floor = 0, arithmetic = 0, allocated = 0;

  void add(const Launch& launch, const Peak& peak) {
    calls += 1.0 / kTimedSteps;
    milliseconds += launch.end.milliseconds_since(launch.start) / kTimedSteps;
    floor += std::max(launch.cost.flops / peak.flops, launch.cost.bytes / peak.bytes) / kTimedSteps;
    arithmetic += launch.cost.flops / peak.flops / kTimedSteps;
    allocated += static_cast<double>(launch.allocated) / kTimedSteps;
  }

  std::vector<std::string> row(double whole) const {
    std::vector<std::string> cells = {
        name, fmt::format("{:.0f}", calls), config::bytes_text(std::llround(allocated)),
        fmt::format("{:.3f}", milliseconds), fmt::format("{:.1f}%", 100 * milliseconds / whole)};
    if (floor == 0) return cells;
    cells.insert(cells.end(), {fmt::format("{:.3f}", floor), fmt::format("{:.1f}", milliseconds / floor),
                               2 * arithmetic > floor ? "arithmetic" : "memory"});
    return cells;
  }
};

double run_steps(Engine& engine, int steps, const char* range) {
  double milliseconds = 0;
  for (int i = 0; i < steps; ++i) {
    nvtxRangePushA(range);
    engine.queue_step();
    milliseconds += engine.finish_step().milliseconds / steps;
    nvtxRangePop();
  }
  return milliseconds;
}

}  // namespace

std::string profile_step(const Config& config, const Hardware& hardware, const Task& task) {
  const Peak peak = measure_peak(hardware);
  Engine engine(config, hardware, task.model_spec(), Purpose::training);
  engine.start_training(*task.dataset(Split::train), 0);
  run_steps(engine, kWarmSteps, "warm-up step");
  const double step = run_steps(engine, kTimedSteps, "step");
  Recorder recorder(hardware.device);
  run_steps(engine, kTimedSteps, "step by op");

  Totals all = {"all"};
  std::map<std::string, Totals> by_name;
  for (const Launch& launch : recorder.launches) {
    all.add(launch, peak);
    by_name.try_emplace(launch.name, Totals{launch.name}).first->second.add(launch, peak);
  }
  std::vector<Totals> ops = {all};
  for (const auto& op : by_name) ops.push_back(op.second);
  std::ranges::stable_sort(ops, std::greater(), &Totals::milliseconds);
  TextTable table = {{"op", "calls", "allocates", "ms", "share", "floor ms", "× floor", "bound by"}};
  for (const Totals& op : ops) table.push_back(op.row(all.milliseconds));
  return fmt::format(
      "A step takes {:.3f} ms and at most {} on {}.\nFloors are at {:.3g} TFLOP/s and {:.0f} GB/s, as "
      "measured just now.\n\n{}",
      step, config::bytes_text(engine.peak_memory_bytes()), hardware.description, peak.flops / 1e9,
      peak.bytes / 1e6, table_text(table));
}

}  // namespace heed
