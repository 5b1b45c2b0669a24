#include "train/step/train_step.h"

#include <fnmatch.h>

#include <algorithm>
#include <cmath>
#include <cstddef>

#include "kernels/map.h"
#include "layers/lora.h"
#include "train/ranks/process_group.h"

namespace heed {
namespace {

// The loss is a sum and not a mean, so each example's gradient starts near 1 and needs little help.
constexpr int64_t kFirstLossScaleExponent = 4;

void add_to(const Tensor& total, const Tensor& part) {
  add_aside(SideJob::sum, total, [=] { launch(Map{.op = MapOp::add, .out = total, .a = total, .b = part}); });
}

void freeze(Parameters& parameters, const Config& config) {
  const auto named_by = [&](const char* key, const std::optional<std::vector<std::string>>& patterns) {
    std::set<std::string> names;
    for (const std::string& pattern : patterns.value_or(std::vector<std::string>())) {
      bool matches = false;
      for (const Parameter& parameter : parameters.all()) {
        if (fnmatch(pattern.c_str(), parameter.name.c_str(), 0) == 0)
          names.insert(parameter.name), matches = true;
      }
      require(matches, key, " has '", pattern, "', which matches no parameter. They have names such as ",
              parameters.all().front().name, " and ", parameters.all()[parameters.all().size() / 2].name);
    }
    return names;
  };
  const std::set frozen = named_by("train.freeze", config.train.freeze);
  const std::set spared = named_by("train.unfreeze", config.train.unfreeze);
  const std::set fresh = named_by("train.fresh", config.train.fresh);
  parameters.freeze([&](const Parameter& one) {
    const bool is_adapted = config.model.lora && !is_adapter(one.name) && !fresh.contains(one.name);
    return (is_adapted || frozen.contains(one.name)) && !spared.contains(one.name);
  });
  require(parameters.all().empty() || !std::ranges::all_of(parameters.all(), &Parameter::is_frozen),
          "train.freeze leaves no parameter to train");
}

}  // namespace

TrainStep::TrainStep(const Config& config, const Hardware& hardware, const ModelSpec& spec, Purpose purpose)
    : model_(spec.build_model(parameters_)),
      recompute_(config.model.recompute),
      pieces_(config.train.pieces),
      group_(hardware.group),
      side_streams_(hardware.overlaps_matmuls) {
  const Device device = hardware.device;
  freeze(parameters_, config);
  parameters_.allocate(device, hardware.dtype,
                       purpose == Purpose::training ? std::optional(config.run.seed) : std::nullopt);
  if (purpose == Purpose::inference) return;

  parameters_.allocate_gradients(/*gives_up_master=*/is_sharded(config, group_));
  const bool scale_loss = hardware.dtype == DType::f16;
  const std::vector<int64_t> counters = {0, scale_loss ? kFirstLossScaleExponent : 0, 0, 0};
  guard_ = {.counters = Tensor::from(counters, {StepGuard::kCounters}, device),
            .numbers = Tensor::zeros({StepGuard::kNumbers}, DType::f32, device),
            .gradients = parameters_.gradients(),
            .rule = {.clip = static_cast<float>(config.optimizer.clip), .scale_loss = scale_loss}};
  optimizer_.emplace(config, group_, parameters_);
  random_state_ = Tensor::zeros({3}, DType::i64, device);
  if (config.run.precision == Precision::fp8) fp8_amax_.emplace(parameters_);
  uses_fp8_ = fp8_amax_ && hardware.fp8;
  if (group_.size == 1 || is_dry_run()) return;

  static_assert(offsetof(StepNumbers, loss_sum) == 0 && offsetof(StepNumbers, count) == sizeof(float));
  stop_votes_ = Tensor::zeros({1}, DType::f32, device);
  reducer_.emplace(group_, parameters_, optimizer_->buckets(),
                   std::vector{guard_.numbers.slice(0, 0, 2), stop_votes_});
}

void TrainStep::begin(const Tensor& random_state, double lr, bool wants_to_stop) const {
  if (stop_votes_) fill(stop_votes_, wants_to_stop ? 1 : 0);
  copy(random_state_, random_state);
  fill(guard_.number(&StepNumbers::lr), static_cast<float>(lr));
}

void TrainStep::train_pass(const Batch& batch, std::vector<AttentionReport>* reports) {
  const int64_t examples = batch[0].size(0);
  std::vector<AttentionReport> of_both_directions;  // A recomputed layer reports again in backward.
  Tape tape;
  const Score score = model_->score(batch, {.random_state = random_state_,
                                            .examples = examples,
                                            .reports = reports != nullptr ? &of_both_directions : nullptr,
                                            .recompute = recompute_,
                                            .fp8 = uses_fp8_ ? &*fp8_amax_ : nullptr,
                                            .pieces = pieces_});
  if (reports != nullptr) *reports = of_both_directions;
  const auto backward = [&] {
    add_to(guard_.number(&StepNumbers::loss_sum), score.loss.value);
    add_to(guard_.number(&StepNumbers::count), score.count);
    tape.backward(score.loss, guard_.number(&StepNumbers::loss_scale));
  };
  // Side streams would keep much of the memory that recomputing is meant to save.
  recompute_ ? backward() : side_streams_.during(backward);

  // Dropout goes by the example, so the next pass starts where this one ends.
  const Tensor first_example = random_state_.select(0, 2);
  launch(Map{
      .op = MapOp::affine, .out = first_example, .a = first_example, .shift = static_cast<float>(examples)});
}

void TrainStep::last_pass(const Batch& batch) {
  if (reducer_) {
    reducer_->reduce_during([&] { train_pass(batch); });
  } else {
    train_pass(batch);
  }
  if (uses_fp8_) {
    if (reducer_) group_.collectives->all_max(fp8_amax_->seen());
    fp8_amax_->end_step();
  }
  optimizer_->update(guard_);
}

Score TrainStep::evaluation_pass(const Tensor& totals, const Batch& batch,
                                 std::vector<AttentionReport>* reports) const {
  const Tape pause(Tape::Mode::paused);
  Score score = model_->score(batch, {.examples = batch[0].size(0), .reports = reports, .pieces = pieces_});
  copy(totals.select(0, 0), score.loss.value);
  copy(totals.select(0, 1), score.count);
  if (totals.size(0) > 2) copy(totals.slice(0, 2, totals.size(0)), score.sums);
  return score;
}

StreamedTensors TrainStep::weights() const {
  StreamedTensors all = optimizer_ ? optimizer_->master() : StreamedTensors();
  all.merge(streamed(parameters_.weights(), [this](bool /*writes*/) { group_.note_progress(false); }));
  return all;
}

StreamedTensors TrainStep::optimizer_state() const {
  StreamedTensors state = optimizer_->state();
  state.merge(streamed({{"counters", guard_.counters}}));
  if (fp8_amax_) state.merge(streamed(fp8_amax_->state()));
  return state;
}

void TrainStep::restore_scales() {
  if (fp8_amax_) {
    if (!uses_fp8_) fp8_amax_->expected().zero();  // They would be stale when a later resume uses them.
    fp8_amax_->restore();
  }
  const Tensor counters = guard_.counters.to(Device::cpu);
  const int64_t exponent = static_cast<const UpdateCounters*>(counters.raw())->loss_scale_exponent;
  fill(guard_.number(&StepNumbers::loss_scale), std::ldexp(1.0F, static_cast<int>(exponent)));
}

void TrainStep::share_state() const {
  Collectives& collectives = *group_.collectives;
  collectives.broadcast(parameters_.working());
  collectives.broadcast(guard_.counters);
  if (fp8_amax_) collectives.broadcast(fp8_amax_->expected());
  optimizer_->share();
}

}  // namespace heed
