#include "train/loop/loop.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/log.h"
#include "core/process.h"
#include "train/loop/progress.h"

namespace heed {
namespace {

using Json = nlohmann::ordered_json;

constexpr int64_t kStepsForAMedian = 20;

// The first example of a dataset alone.
class FirstExample : public Dataset {
 public:
  explicit FirstExample(const Dataset& all) : all_(all) {}
  std::vector<Field> fields() const override { return all_.fields(); }
  int64_t size() const override { return 1; }
  void read(int64_t index, const Example& out) const override { all_.read(index, out); }
  void draw(const Draw& /*which*/, const Example& out) const override { all_.read(0, out); }
  void pad(const Example& out) const override { all_.pad(out); }

 private:
  const Dataset& all_;
};

double median(std::vector<double>& values) {
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::nth_element(values.begin(), middle, values.end());
  return values.size() % 2 == 1 ? *middle : (*middle + *std::max_element(values.begin(), middle)) / 2;
}

int64_t total_steps(const TrainConfig& train, const Dataset& data) {
  if (!train.epochs) return train.steps;
  const double steps = *train.epochs * static_cast<double>(data.size()) / static_cast<double>(train.batch);
  require(steps <= 1e9, "train.epochs: ", *train.epochs, " epochs take ", steps,
          " steps, and the limit is 1e9");
  // 1.1 epochs of 100 steps are a hair over 110 in floating point.
  return std::max<int64_t>(1, static_cast<int64_t>(std::ceil(steps * (1 - 1e-12))));
}

// They are let through, as a comparison may turn LoRA or freezing off in some of its runs.
void warn_of_idle_keys(const Config& config) {
  if (config.model.lora) return;
  if (config.model.lora_alpha) warn("model.lora_alpha has no effect without model.lora");
  if (config.train.fresh) warn("train.fresh has no effect without model.lora");
  if (config.train.unfreeze && !config.train.freeze)
    warn(
        "train.unfreeze has no effect, as nothing is frozen; to train only those weights, add "
        "\"freeze='*'\"");
}

bool is_out_of_patience(const TrainConfig& train, const TrainingState& state) {
  return train.patience && state.stale_validations >= *train.patience;
}

}  // namespace

std::unique_ptr<Task> prepare_training(Config& config, const std::optional<StoredModel>& from) {
  warn_of_idle_keys(config);
  std::unique_ptr<Task> task =
      open_task(config, {.reads = TaskRequest::Reads::training_data, .from = from ? &*from : nullptr});
  task->complete(config);
  if (config.model.lora && !config.train.fresh)
    config.train.fresh = fresh_weights(config, *from, *task, /*is_quiet=*/true);
  config.train.steps = total_steps(config.train, *task->dataset(Split::train));
  return task;
}

bool is_over(const TrainConfig& train, const TrainingState& state) {
  return state.step >= train.steps || is_out_of_patience(train, state);
}

Loop::Loop(const Config& config, const Hardware& hardware, const Task& task, RunFolder* folder)
    : config_(config),
      hardware_(hardware),
      task_(task),
      group_(hardware.group),
      folder_(folder),
      validation_(task.dataset(Split::validation)),
      probe_(std::make_unique<FirstExample>(*task.dataset(Split::train))),
      engine_(config, hardware, task.model_spec(), Purpose::training) {
  if (folder_ != nullptr) report_.emplace(snapshot(), hardware, engine_, *folder_);
}

void Loop::begin(const StartingPoint& start) {
  engine_.with_state([&] {
    if (start.checkpoint) {
      start.checkpoint->load_into(engine_);
      state_ = start.checkpoint->state();
      if (!state_.best_metrics.is_null()) task_.calibrate(state_.best_metrics);
    }
    state_.steps = config_.train.steps;
    folder_->begin(snapshot(), start);
    if (state_.best_step > 0 && !folder_->best(state_)) restore_best(start.rewinds);
  });
  const std::string shared = group_.from_leader(state_.text());
  if (!group_.is_leader()) state_ = TrainingState::from_text(shared);
  engine_.share_state();
  saved_step_ = state_.step;
}

void Loop::restore_best(bool was_rewound) {
  if (state_.best_step == state_.step) {
    if (!was_rewound) note("best/ is damaged or behind, and is written again from last/");
    folder_->save_best(snapshot());
  } else {
    warn(fmt::format("best/ no longer holds step {}, so the search for the best starts anew",
                     state_.best_step));
    state_.best_step = state_.stale_validations = 0;
  }
}

bool Loop::is_validation_due(int64_t step) const {
  if (validation_ == nullptr) return false;
  return step % config_.train.validate_every == 0 || step == config_.train.steps ||
         (step == 1 && task_.starts_fitted());
}

int Loop::train(int64_t stop_after) {
  const TrainConfig& train = config_.train;
  const int64_t last_step = std::min(train.steps, stop_after);
  const auto is_save_due = [&](int64_t step) {
    return step % train.checkpoint_every == 0 || step == last_step;
  };
  if (state_.step >= last_step || is_over(train, state_)) return 0;

  const StopRequests stop_requests;
  // Several ranks vote in each step, so that all stop after the same one, whichever got the signal.
  bool has_voted_to_stop = false;
  const auto is_stopping = [&] { return group_.size == 1 ? StopRequests::signal() != 0 : has_voted_to_stop; };
  Progress progress(train.steps, task_.unit());
  engine_.start_training(*task_.dataset(Split::train), state_.step);
  for (int64_t queued = state_.step; state_.step < last_step && !is_over(train, state_);) {
    // Nothing is queued behind a step whose weights will be validated or saved.
    while (!is_stopping() && queued < state_.step + Engine::kQueuedSteps &&
           (queued == state_.step || !(is_validation_due(queued) || is_save_due(queued)))) {
      engine_.queue_step(StopRequests::signal() != 0);
      ++queued;
    }
    if (queued == state_.step) break;
    const StepResult result = engine_.finish_step();
    has_voted_to_stop |= result.stop_wanted;
    const bool logged = record(result);
    if (group_.is_leader()) progress.update(result, logged);
    if (is_validation_due(state_.step)) validate();
    if (is_save_due(state_.step) || state_.best_step == state_.step) save();
    if (report_ && (validation_ != nullptr ? is_validation_due(state_.step) : saved_step_ == state_.step))
      report_->update(latest_);
  }
  if (saved_step_ != state_.step) save();
  if (report_) report_->write();
  if (group_.size > 1 && !engine_.has_same_weights_on_all_ranks())
    warn("the ranks' weights differ, as a faulty GPU or link can make them. The checkpoint holds rank 0's");
  return static_cast<int>(group_.highest(StopRequests::signal()));
}

// Returns whether the step was logged.
bool Loop::record(const StepResult& result) {
  if (result.diverged) {
    diverged(result.step,
             fmt::format("the loss is {:.5g} and the gradient's norm {:.5g}", result.loss, result.grad_norm));
  }
  state_.step = result.step;
  // A checkpoint of format 1 has not counted, so its steps are taken to be like this one.
  state_.seen += std::llround(result.count) * (state_.seen == 0 ? result.step : 1);
  state_.seconds += result.milliseconds / 1000;
  step_times_.push_back(result.milliseconds);
  total_ms_ += result.milliseconds;
  waited_ms_ += result.waited_milliseconds;
  if (total_ms_ > 0) state_.data_wait = waited_ms_ / total_ms_;
  if (result.step % config_.train.log_every != 0 && result.step != 1 && result.step != config_.train.steps) {
    return false;
  }
  Json values = {{"loss", result.loss},
                 {"lr", result.lr},
                 {"grad_norm", result.grad_norm},
                 {"step_ms", result.milliseconds}};
  if (result.skipped) values["skipped"] = true;
  log("train", values);
  return true;
}

void Loop::log(std::string_view split, Json values) {
  if (state_.seen > 0) values[task_.unit() + "_seen"] = state_.seen;
  values["seconds"] = state_.seconds;
  if (folder_ != nullptr) folder_->log(state_.step, split, values);
}

void Loop::validate() {
  engine_.use_average(true);
  const Evaluation evaluation = finite_evaluation(*validation_, "the validation loss");
  const Json metrics = task_.metrics(evaluation);
  task_.calibrate(metrics);
  if (state_.validated_step != state_.step) log("validation", metrics);
  state_.validated_step = state_.step;
  latest_ = evaluation;
  if (state_.best_step == 0 || state_.best_metrics.is_null() ||
      evaluation.loss < state_.best_metrics.at("loss").get<double>()) {
    state_.best_step = state_.step;
    state_.best_metrics = metrics;
    best_ = evaluation;
    state_.stale_validations = 0;
  } else {
    ++state_.stale_validations;
  }
  note(fmt::format("step {}/{}  validation loss {:#.5g}  best {:#.5g} at step {}", state_.step, state_.steps,
                   evaluation.loss, state_.best_metrics.at("loss").get<double>(), state_.best_step));
}

void Loop::save() {
  engine_.use_average(false);
  // One huge update leaves weights that are finite but useless, which only the next loss would show.
  if (state_.validated_step != state_.step || config_.optimizer.ema)
    finite_evaluation(*probe_, "the loss after its update");
  if (validation_ == nullptr) state_.best_step = state_.step;
  // The first steps after a resume are slow, so a few of them do not replace the median of many.
  const int64_t timed = std::ssize(step_times_);
  if (timed > 0 && timed >= std::min(kStepsForAMedian, state_.step - timed))
    state_.step_ms = median(step_times_);
  state_.peak_memory_bytes = peak_memory_bytes();
  engine_.with_state([&] { folder_->save(snapshot()); });
  saved_step_ = state_.step;
  engine_.use_average(true);  // for the report's figures
}

std::string Loop::finish() {
  engine_.use_average(true);
  // These are still to do if best/ was lost, or train.steps was lowered to where the run had been stopped.
  if (state_.best_step == 0 || (validation_ != nullptr && state_.validated_step != state_.step)) {
    if (validation_ != nullptr) validate();
    save();
  }
  const bool stopped_early = state_.step < config_.train.steps;
  if (stopped_early) {
    note(fmt::format("Stopping early at step {}: no new best in {} validations", state_.step,
                     state_.stale_validations));
  }
  if (state_.best_step != state_.step) {
    engine_.with_state([&] {
      const std::optional<Checkpoint> best = folder_->best(state_);
      if (!best)
        throw Error("best/ was damaged during the run. Run the same command again to finish without it");
      best->load_into(engine_);
    });
    engine_.share_state();
  }
  if (!state_.best_metrics.is_null()) task_.calibrate(state_.best_metrics);
  // A task's view may need the sums, which a checkpoint does not keep.
  if (validation_ != nullptr && best_.count == 0 && task_.model_spec().sums > 0)
    best_ = engine_.evaluate(*validation_);

  Json test;
  if (const Dataset* data = task_.dataset(Split::test)) {
    test = task_.metrics(engine_.evaluate(*data));
    log("test", test);
  }
  std::string summary = metrics_text(Json{{"steps", state_.step},
                                          {"stopped_early", stopped_early},
                                          {"parameters", engine_.plan().parameters},
                                          {"device", message(hardware_.device)},
                                          {"ranks", group_.size},
                                          {"precision", hardware_.precision},
                                          {"step_ms", state_.step_ms},
                                          {"data_wait", state_.data_wait},
                                          {"peak_memory_bytes", peak_memory_bytes()},
                                          {"best_step", state_.best_step},
                                          {"validation", state_.best_metrics},
                                          {"test", test}});
  if (report_) report_->finish(best_, test);
  if (folder_ != nullptr)
    folder_->finish(snapshot(), summary);  // last, as no later command adds to a finished run
  return summary;
}

int64_t Loop::peak_memory_bytes() const {
  return std::max(state_.peak_memory_bytes, group_.highest(engine_.peak_memory_bytes()));
}

Evaluation Loop::finite_evaluation(const Dataset& data, const char* what) {
  const Evaluation evaluation = engine_.evaluate(data);
  if (!std::isfinite(evaluation.loss)) diverged(state_.step, fmt::format("{} is {}", what, evaluation.loss));
  return evaluation;
}

void Loop::diverged(int64_t step, const std::string& symptom) {
  if (report_) report_->write();
  const std::string kept =
      saved_step_ > 0 ? fmt::format("last/ still holds step {}", saved_step_) : "Nothing was saved";
  throw Diverged(fmt::format("training diverged at step {}: {}.\n{}", step, symptom, kept));
}

}  // namespace heed
