// A tier is one GPU implementation of a family of attention. Each family lists its tiers in one table,
// fastest first, and a call goes to the first that does not refuse it. The report, the dry run, forward and
// backward all ask that table, so what is reported is what runs.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <string_view>

#include "core/tensor.h"

namespace heed {

// The tiers that a call gets, as `train check` shows them.
struct AttentionKernel {
  std::string name;           // forward's, or cpu
  std::string reason;         // why no faster one takes the call
  std::string backward = {};  // backward's, if it is another
};

inline AttentionKernel cpu_kernel() { return {"cpu", "the tensors are on the CPU"}; }

// All that a choice depends on besides the call. A test can describe any GPU with it.
struct TierTarget {
  GpuInfo gpu;              // its arch is at most that of the code that it runs
  bool has_hopper = false;  // it runs code that was built for sm_90a
  std::string_view first;   // HEED_ATTENTION: the first tier to try
  std::string_view cap;     // a variable that makes the GPU look smaller, if one is set
  bool asks_cudnn = true;   // false leaves out cuDNN's own opinion, for which it must build a plan

  // The current GPU, under this process's variables.
  static TierTarget current();

  std::string tensor_core_refusal(DType dtype) const;
};

template <class Forward, class Backward>
struct Tier {
  std::string_view name;
  // Why the tier cannot take a call, or nothing. They read no element and queue no work.
  std::string (*forward_refusal)(const Forward&, const TierTarget&);
  std::string (*backward_refusal)(const Backward&, const TierTarget&);
  int64_t (*scratch)(const Backward&, const TierTarget&);  // the large part of backward's, in bytes
  void (*forward)(const Forward&);
  void (*backward)(const Backward&);
  bool is_fallback = false;  // a report gives the reason for landing here
};

// For the refusal of a family's last tier.
template <class Kernel>
std::string takes_all(const Kernel& /*kernel*/, const TierTarget& /*target*/) {
  return "";
}

// For a function of a .cu file in a constexpr table, which can then be tested in a build without CUDA.
template <class Function>
constexpr Function* if_cuda(Function* function) {
  return kHasCuda ? function : nullptr;
}

template <class Forward, class Backward>
struct TierTable {
  using Row = Tier<Forward, Backward>;
  std::span<const Row> tiers;

  void forward(const Forward& kernel) const {
    choose(&Row::forward_refusal, kernel, TierTarget::current()).tier.forward(kernel);
  }

  void backward(const Backward& kernel) const {
    choose(&Row::backward_refusal, kernel, TierTarget::current()).tier.backward(kernel);
  }

  int64_t scratch(const Backward& kernel, TierTarget target) const {
    target.asks_cudnn = false;  // A search for the size of a pass would build a plan for each size.
    return choose(&Row::backward_refusal, kernel, target).tier.scratch(kernel, target);
  }

  // `backward` is null if none will follow.
  AttentionKernel report(const Forward& forward, const Backward* backward, const TierTarget& target) const {
    const auto [tier, reason] = choose(&Row::forward_refusal, forward, target);
    const Row& other = backward == nullptr ? tier : choose(&Row::backward_refusal, *backward, target).tier;
    return {std::string(tier.name), tier.is_fallback ? reason : "",
            std::string(&other == &tier ? "" : other.name)};
  }

 private:
  struct Choice {
    const Row& tier;
    std::string reason;  // why the one before it was passed over
  };

  template <class Refusal, class Kernel>
  Choice choose(Refusal refusal_of, const Kernel& kernel, const TierTarget& target) const {
    auto tier = target.first.empty() ? tiers.begin() : std::ranges::find(tiers, target.first, &Row::name);
    if (tier == tiers.end())
      tier = std::ranges::find(tiers, "portable", &Row::name);  // a family without cuDNN
    std::string reason = tier == tiers.begin() ? "" : "HEED_ATTENTION is " + std::string(target.first);
    for (; tier != tiers.end(); ++tier) {
      std::string refusal = ((*tier).*refusal_of)(kernel, target);
      if (refusal.empty()) return {*tier, reason};
      reason = std::move(refusal);
    }
    throw Error("attention: no kernel takes the call: " + reason);
  }
};

}  // namespace heed
