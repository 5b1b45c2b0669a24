#include "layers/attention/gated.h"

#include <cmath>

#include "core/random.h"
#include "layers/ops/gated.h"
#include "layers/ops/general.h"

namespace heed {
namespace {

using Range = std::array<int64_t, 2>;

struct GateOptions {
  std::optional<Range> timescale;  // the tokens over which the first and the last head start to decay by e
};

struct RangeOfTokens {
  static constexpr config::Count kTokens = {1, config::kMaxContext};

  static std::string expected() { return "a list of two, each " + kTokens.expected(); }
  static std::optional<Range> read(const config::Value& value) {
    const auto counts = read_list(kTokens, value);
    if (!counts || counts->size() != 2) return std::nullopt;
    return Range{counts->front(), counts->back()};
  }
  static config::Value write(const Range& range) { return config::write_list<config::Count>(range); }
};

// Mamba-2 and Qwen3.5 draw a head's start. Here the draw follows from the layer's name.
float uniform(const std::string& name, int64_t head, int which) {
  return philox(0, 0, random_site(name), head).uniform(which);
}

Init step_bias_start(const AttentionSetup& setup) {
  const std::optional<Range> range = setup.options.own.get<GateOptions>().timescale;
  return {.pattern = [range, name = setup.name, heads = setup.model.heads](int64_t h) {
    const auto between = [](double low, double high, double share) {
      return low * std::pow(high / low, share);
    };
    const double place = heads > 1 ? static_cast<double>(h) / static_cast<double>(heads - 1) : 0.5;
    const double step =
        range ? 1 / between(static_cast<double>((*range)[0]), static_cast<double>((*range)[1]), place)
              : between(0.001, 0.1, uniform(name, h, 0));
    return static_cast<float>(std::log(std::expm1(step)));
  }};
}

Init log_rate_start(const AttentionSetup& setup) {
  if (setup.options.own.get<GateOptions>().timescale) return {};
  return {.pattern = [name = setup.name](int64_t h) { return std::log(16 * uniform(name, h, 1)); }};
}

const Var* add_projection(const AttentionSetup& setup, const char* name) {
  return &setup.parameters.add(setup.name + name, {setup.model.heads, setup.model.width},
                               {.deviation = weight_deviation(setup.model.width)}, Role::matrix);
}

}  // namespace

GatedRecurrence::GatedRecurrence(const AttentionSetup& setup, bool is_delta)
    : name_(setup.name),
      causal_(setup.options.causal),
      beta_weight_(is_delta ? add_projection(setup, ".beta.weight") : nullptr),
      step_weight_(add_projection(setup, ".steps.weight")),
      step_bias_(&setup.parameters.add(name_ + ".step_bias", {setup.model.heads}, step_bias_start(setup))),
      log_rates_(&setup.parameters.add(name_ + ".log_rates", {setup.model.heads}, log_rate_start(setup))) {}

Var GatedRecurrence::operator()(const Heads& heads, const AttentionInput& input, const Pass& pass) const {
  const auto by_head = [&](const Var& x) {
    const Var split = input.split(x, x.size(2));
    return reshape(split, {split.size(0), split.size(1), split.size(2)});
  };
  const GatedExtras by_token = gates(input.x, *step_weight_, beta_weight_ != nullptr ? *beta_weight_ : Var(),
                                     *step_bias_, *log_rates_);
  const GatedExtras extras = {.beta = by_token.beta ? by_head(by_token.beta) : Var(),
                              .log_decay = by_head(by_token.log_decay),
                              .return_state = pass.carried != nullptr};
  GatedCall call = {.q = heads.q.value,
                    .k = heads.k.value,
                    .v = heads.v.value,
                    .beta = extras.beta.value,
                    .initial_state = pass.carried != nullptr ? pass.carried->states[name_] : Tensor(),
                    .documents = pass.documents,
                    .scale = 1 / std::sqrt(static_cast<float>(heads.q.size(3)))};
  if (pass.reports != nullptr && !pass.reports->empty()) pass.reports->back().kernel = gated_kernel(call);
  const LightningResult result = gated_attention(heads, call, extras);
  if (pass.carried != nullptr) pass.carried->states[name_] = result.state.value;
  if (causal_) return result.out;
  call.reverse = true;
  return result.out + gated_attention(heads, call, extras).out;
}

config::Key timescale_key(AttentionOptions& options) {
  return config::key("model.attention.timescale", options.own.get<GateOptions>().timescale,
                     config::Optional<RangeOfTokens>{});
}

}  // namespace heed
