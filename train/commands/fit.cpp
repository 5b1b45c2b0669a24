// Whether a model fits the memory, and what would make it fit.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "core/log.h"
#include "train/commands/shared.h"
#include "train/loop/loop.h"

namespace heed {
namespace {

// An optimizer that needs whole matrices gives the ranks unequal parts.
int fullest_rank(const Config& config, const Hardware& hardware, const ModelSpec& spec) {
  if (!is_sharded(config, hardware.group)) return 0;
  Pool counting(Pool::Mode::dry);
  const AllocatorScope scope(counting);
  const TrainStep step(config, hardware, spec, Purpose::training);
  std::vector<int64_t> owned(hardware.group.size);
  for (const Bucket& bucket : step.optimizer().buckets()) {
    for (size_t rank = 0; rank < owned.size(); ++rank) owned[rank] += bucket.parts[rank].size();
  }
  return static_cast<int>(std::ranges::max_element(owned) - owned.begin());
}

MemoryPlan plan_for(const Config& config, Hardware hardware, const Task& task, int64_t ranks) {
  const ModelSpec spec = task.model_spec();
  hardware.group.size = static_cast<int>(ranks);
  hardware.group.rank = fullest_rank(config, hardware, spec);
  return plan_memory(config, hardware, spec, Purpose::training);
}

bool succeeds(const std::function<void()>& work) {
  try {
    work();
    return true;
  } catch (const InputError&) {
    return false;
  }
}

class Advisor {
 public:
  Advisor(const Arguments& arguments, const Config& config, const Hardware& hardware, const Task& task)
      : arguments_(arguments), config_(config), hardware_(hardware), task_(task) {}

  // The refusal's second line is general advice, which a change that costs nothing replaces.
  std::string advice(const std::string& refusal) const {
    const std::string smallest =
        refusal.substr(0, refusal.find('\n')) + ".\nThe smallest change that fits is ";
    // First come the keys that change no result: each alone, and then together.
    Overrides harmless;
    if (!config_.optimizer.shard && ranks_ > 1) harmless.emplace_back(kShard);
    Overrides alone = harmless;
    if (config_.train.micro_batch) {
      harmless.emplace_back("train.micro_batch=auto");  // which recomputes where it must
      alone.insert(alone.end(), {"model.recompute=true", harmless.back()});
    }
    for (const std::string& one : alone) {
      if (fits({one})) return smallest + one;
    }
    if (harmless.size() > 1 && fits(harmless)) return fmt::format("{}{}", smallest, fmt::join(harmless, " "));

    std::string lines;
    for (const Overrides& change : {more_gpus(harmless), shorter_context(harmless), fewer_layers(harmless)}) {
      if (!change.empty()) lines += fmt::format("\n  {}", fmt::join(change, " "));
    }
    return lines.empty() ? refusal
                         : refusal + "\nEach of these is the smallest change of its kind that fits:" + lines;
  }

 private:
  using Overrides = std::vector<std::string>;
  static constexpr const char* kShard = "optimizer.shard=true";

  // With the config and the data that the command would have, given these overrides too.
  bool fits(const Overrides& more) const {
    return succeeds([&] {
      Overrides all = arguments_.overrides;
      all.insert(all.end(), more.begin(), more.end());
      std::optional<StoredModel> from;
      Config config = load_config(arguments_.target, all, &from);
      plan_for(config, hardware_, *prepare_training(config, from), ranks_);
    });
  }

  Overrides more_gpus(Overrides change) const {
    Config config = config_;
    config.optimizer.shard = true;
    config.train.micro_batch.reset();
    const auto fits_on = [&](int64_t ranks) {
      return succeeds([&] { plan_for(config, hardware_, task_, ranks); });
    };
    if (hardware_.device != Device::cuda || !fits_on(kMostRanks)) return {};
    if (!config_.optimizer.shard && ranks_ == 1) change.emplace_back(kShard);
    change.push_back(message("--gpus ", nearest_fit(kMostRanks, ranks_, fits_on)));
    return change;
  }

  // Gives `key` the highest multiple of `unit` that fits.
  Overrides lowered(Overrides change, const char* key, int64_t value, int64_t unit) const {
    change.emplace_back();
    const auto fits_with = [&](int64_t units) {
      change.back() = message(key, '=', units * unit);
      return fits(change);
    };
    const int64_t units = nearest_fit(0, ceil_div(value, unit), fits_with);
    change.back() = message(key, '=', units * unit);
    return units > 0 ? change : Overrides();
  }

  Overrides shorter_context(const Overrides& change) const {
    constexpr int64_t kTile = 128;
    const auto context = config_json(config_).at("data").value("context", nlohmann::ordered_json());
    if (!context.is_number()) return {};
    return lowered(change, "data.context", context.get<int64_t>(), context > 8 * kTile ? kTile : 1);
  }

  Overrides fewer_layers(const Overrides& change) const {
    return config_.from.empty() ? lowered(change, "model.layers", config_.model.layers, 1) : Overrides();
  }

  const Arguments& arguments_;
  const Config& config_;
  const Hardware& hardware_;
  const Task& task_;
  int ranks_ = hardware_.group.size;
};

}  // namespace

int64_t nearest_fit(int64_t none, int64_t too_much, const std::function<bool(int64_t)>& fits) {
  int64_t best = none, refused = too_much;
  while (std::abs(refused - best) > 1) {
    const int64_t middle = (best + refused) / 2;
    (fits(middle) ? best : refused) = middle;
  }
  // The pool rounds its blocks' sizes, so a number may fit just beyond one that does not.
  const int64_t longest_gap = std::clamp<int64_t>(best / 16, 3, 32);
  const int64_t step = too_much > none ? 1 : -1;
  for (int64_t next = refused; next != too_much && std::abs(next - best) <= longest_gap; next += step) {
    if (next != refused && fits(next)) best = next;
  }
  return best;
}

MemoryPlan plan_or_advise(const Arguments& arguments, const Config& config, const Hardware& hardware,
                          const Task& task) {
  try {
    return plan_for(config, hardware, task, hardware.group.size);
  } catch (const DoesNotFit& refusal) {
    mute_messages(true);  // The trials would repeat every warning about the data.
    const std::string advice = Advisor(arguments, config, hardware, task).advice(refusal.what());
    mute_messages(false);
    const bool lacks_gpu = hardware.device == Device::cpu && config.run.device != DeviceChoice::cpu;
    refuse(advice, lacks_gpu ? "\nTo plan for GPUs that are not here, add --gpus N run.memory=80GB" : "");
  }
}

}  // namespace heed
