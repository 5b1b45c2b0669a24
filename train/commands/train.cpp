// `train` and `train check`.
#include <fmt/format.h>

#include <algorithm>
#include <iostream>
#include <sstream>

#include "core/log.h"
#include "core/process.h"
#include "data/files/json.h"
#include "train/commands/shared.h"
#include "train/loop/loop.h"
#include "train/optimizers/optimizer.h"
#include "train/report/report.h"

namespace heed {
namespace {

void announce_resume(const Config& config, const TrainingState& state) {
  const int64_t steps = config.train.steps;
  note(fmt::format("Resuming after step {}", state.step));
  if (steps == state.steps || is_over(config.train, state)) return;
  note(fmt::format("train.steps was {} and is now {}: the learning rate goes from {:.4g} to {:.4g}",
                   state.steps, steps, learning_rate(config.optimizer, state.step, state.steps),
                   learning_rate(config.optimizer, state.step + 1, steps)));
}

// A config that was written for another recipe may pin a rate that does not suit this one.
void announce_departures(const Config& config) {
  std::string text;
  for (const auto& [key, usual, own] : departures_from_recipe(config))
    text += message(text.empty() ? "" : "; ", key, " is ", own, ", not ", usual);
  if (!text.empty()) note(message("The config departs from recipe ", config.recipe, ": ", text));
}

void warn_of_long_validations(const TrainConfig& train, const Dataset* validation) {
  constexpr int64_t kManyBatches = 1000, kBatchesInAStepsTime = 3;
  const int64_t batches = validation != nullptr ? validation->size() / train.batch : 0;
  if (batches < kManyBatches || batches < kBatchesInAStepsTime * std::min(train.validate_every, train.steps))
    return;
  warn(message("each validation scores ", batches,
               " batches, and so takes longer than the steps before it; hold out less data, or raise "
               "train.validate_every"));
}

// The summary, if the run has ended and nothing is left to do or to repair.
std::optional<std::string> finished_summary(const Config& config, const RunFolder& folder,
                                            const TrainingState& state) {
  std::optional<std::string> summary = is_over(config.train, state) ? folder.summary() : std::nullopt;
  if (!summary || folder.best(state)) return summary;
  if (state.best_step == state.step) return std::nullopt;  // last/ can give best/ again
  warn(fmt::format("best/ no longer holds step {}, which the summary describes", state.best_step));
  return summary;
}

int profile_command(const Arguments& arguments) {
  std::optional<StoredModel> from;
  Config config = load_config(arguments.target, arguments.overrides, &from);
  const Hardware hardware = take_hardware({}, config, arguments);
  const std::unique_ptr<Task> task = prepare_training(config, from);
  std::cout << profile_step(config, hardware, *task);
  return 0;
}

struct Opening {
  StartingPoint start;
  std::optional<std::string> summary;  // of a run that has finished
};

Opening open_run(const Config& config, const Task& task, const RunFolder& folder,
                 std::optional<int64_t> rewind) {
  StartingPoint start =
      rewind ? folder.rewind_point(config, task, *rewind) : folder.resume_point(config, task);
  const TrainingState state = start.checkpoint ? start.checkpoint->state() : TrainingState();
  require(state.step <= config.train.steps, "train.steps is ", config.train.steps, ", but ", config.run.dir,
          " is already at step ", state.step,
          ".\nRaise it, set another run.dir, or start anew with --overwrite");
  if (rewind) {
    std::string text = message("Rewinding to step ", state.step);
    for (const auto& [key, before, after] : start.changes)
      text += message("; ", key, " was ", before, " and is now ", after);
    note(text + ". What came later stays in last.kept/rewound-N until the run has passed it");
  } else if (start.checkpoint) {
    if (auto summary = finished_summary(config, folder, state)) {
      note(fmt::format("{} has finished{}. --overwrite starts it anew", config.run.dir,
                       state.step < config.train.steps
                           ? ": its patience ran out"
                           : ". A higher train.steps with this run.dir continues it"));
      return {.summary = std::move(summary)};
    }
    announce_resume(config, state);
  }
  return {std::move(start)};
}

// A launcher that starts a command again means it to go on, unless kOverwriteMark shows that `compare` has
// yet to start this run anew.
Arguments for_this_attempt(Arguments arguments, const ProcessGroup& group, const Config& config) {
  // torchrun counts a restart only on the node that failed.
  const bool restarts = group.highest(is_restart() ? 1 : 0) == 1;
  if (!restarts || (!arguments.overwrite && !arguments.rewind) ||
      std::filesystem::exists(std::filesystem::path(config.run.dir) / kOverwriteMark))
    return arguments;
  warn(message("this is a restart, so ", arguments.overwrite ? "--overwrite" : "--rewind",
               " is not repeated. If the first attempt failed before it trained, submit the job anew"));
  arguments.overwrite = false;
  arguments.rewind.reset();
  return arguments;
}

void announce_stop(const Arguments& arguments, const RunFolder& folder, int64_t step, int signal) {
  if (arguments.rewind || folder.has_moved())
    return note(
        message("Stopped after step ", step, ". This resumes the run:\n  ", command_for(arguments, folder)));
  std::string without = arguments.overwrite ? " without --overwrite" : "";
  if (signal == 0) without += arguments.overwrite ? " and --stop-after" : " without --stop-after";
  note(message("Stopped after step ", step, ". The same command", without, " resumes the run"));
}

int train_in(const ProcessGroup& group, const Arguments& typed) {
  std::optional<StoredModel> from;
  Config config = load_config(typed.target, typed.overrides, &from);
  if (typed.rewind) find_rewound_folder(config, typed);
  const Arguments arguments = for_this_attempt(typed, group, config);
  keep_sticky_keys(config, arguments, group);
  const Hardware hardware = take_hardware(group, config, arguments);
  const auto folder = group.is_leader() ? std::make_unique<RunFolder>(config.run.dir) : nullptr;
  const std::unique_ptr<Task> task = prepare_training(config, from);
  require_same_data(group, *task);

  Opening opening =
      folder && !arguments.overwrite ? open_run(config, *task, *folder, arguments.rewind) : Opening();
  if (group.highest(opening.summary ? 1 : 0) == 1) {
    group.leave();
    std::cout << opening.summary.value_or("");
    return 0;
  }

  if (folder && !arguments.overwrite && !config.train.keep) config.train.keep = folder->stored_keep();
  Loop loop(config, hardware, *task, folder.get());
  loop.engine().with_state([&] {
    if (!opening.start.checkpoint && from) load_pretrained(config, *from, *task, loop.engine());
  });
  from.reset();  // It may be this run's own checkpoint, whose files would keep their disk space.
  if (folder && arguments.overwrite) folder->clear();  // only now that nothing can be refused any more
  loop.begin(opening.start);
  opening.start.checkpoint.reset();  // its files would keep their disk space
  if (folder && arguments.rewind)
    note("After an interruption, this resumes the run:\n  " + command_for(arguments, *folder));
  const MemoryPlan& plan = loop.engine().plan();
  int64_t trained = plan.parameters;
  for (const auto& entry : loop.engine().frozen_weights()) trained -= count_of(entry.second.shape);
  note(fmt::format(
      "Training {}{} parameters on {}: {} steps of {} examples, {} in a pass{}{}\nRun folder: {}",
      trained < plan.parameters ? message(trained, " of ") : "", plan.parameters, hardware.description,
      config.train.steps, config.train.batch, plan.pass_size, plan.recompute ? ", recomputed" : "",
      plan.pieces > 1 ? message(" in ", plan.pieces, " pieces") : "", config.run.dir));
  announce_departures(config);
  warn_of_long_validations(config.train, task->dataset(Split::validation));

  std::string summary;
  try {
    const int signal = loop.train(arguments.stop_after);
    if (signal != 0 || !is_over(config.train, loop.state())) {
      if (folder) announce_stop(arguments, *folder, loop.state().step, signal);
      group.leave();
      return signal != 0 ? kSignalStatus + signal : 0;
    }
    summary = loop.finish();
  } catch (const Diverged& fault) {
    // The first rank to fail ends them all, so each must have the whole message.
    throw Error(message(fault.what(), ". ",
                        group.from_leader(folder ? advice_on_divergence(arguments, config, *folder) : "")));
  } catch (const Error& fault) {
    if (!arguments.overwrite && !arguments.rewind) throw;
    throw Error(message(fault.what(), ".\nThe run has begun, so leave out ",
                        arguments.overwrite ? "--overwrite" : "--rewind", " to resume it"));
  }
  group.leave();
  if (!group.is_leader()) return 0;
  std::cout << summary << std::flush;
  std::ostringstream sample;
  loop.engine().with_model([&](const LoadedModel& loaded) { task->sample(loaded, sample); });
  if (!sample.view().empty()) note("A sample from the best checkpoint:\n" + sample.str());
  return 0;
}

}  // namespace

int train_command(const Arguments& arguments) {
  const Placement place = find_placement();
  const int to_start = place.size == 1 ? static_cast<int>(chosen_gpus(arguments, place).size()) : 0;
  if (arguments.profile) {
    require(place.size == 1 && to_start <= 1, "--profile measures one GPU; start a single rank for it");
    return profile_command(arguments);
  }
  if (to_start > 1) {
    load_config(arguments.target, arguments.overrides);  // so that a mistake is not put down to a rank
    return supervise(to_start, arguments.words);
  }
  const ProcessGroup group = join_group(place);
  try {
    return train_in(group, arguments);
  } catch (const std::exception& error) {
    group.fail(error);
    throw;
  }
}

int check_command(const Arguments& arguments) {
  using nlohmann::ordered_json;
  std::optional<StoredModel> from;
  Config config = load_config(arguments.target, arguments.overrides, &from);
  keep_sticky_keys(config, arguments);
  const Hardware hardware = arguments.gpus ? plan_hardware(config.run, gpus_asked_for(*arguments.gpus))
                                           : choose_hardware(config.run);
  require(!hardware.is_planned || config.run.memory,
          "no GPU was found, so say how much memory each of them has, as with run.memory=80GB");
  const std::unique_ptr<Task> task = prepare_training(config, from);
  const MemoryPlan plan = plan_or_advise(arguments, config, hardware, *task);
  if (from) fresh_weights(config, *from, *task, /*is_quiet=*/false);

  ordered_json attention = ordered_json::array();
  for (const AttentionReport& report : plan.attention) {
    ordered_json layer = attention_json(report.options);
    layer["name"] = report.name;
    const auto& [forward, reason, backward] = report.kernel;
    layer["kernel"] = forward;
    layer["backward_kernel"] = backward.empty() ? forward : backward;
    layer["reason"] = report.note + (report.note.empty() || reason.empty() ? "" : "; ") + reason;
    attention.push_back(layer);
  }
  const ordered_json keys = config_json(config);
  ordered_json recipe = ordered_json::object();
  for (const std::string& name : config.set_by_recipe) {
    std::string path = '/' + name;
    std::ranges::replace(path, '.', '/');
    recipe[name] = keys.at(ordered_json::json_pointer(path));
  }
  announce_departures(config);
  note("Training would run on " + hardware.description);
  std::cout << json_text(ordered_json{{"config", keys},
                                      {"recipe", recipe},
                                      {"data", task->describe_data()},
                                      {"steps", config.train.steps},
                                      {"parameters", plan.parameters},
                                      {"device", message(hardware.device)},
                                      {"ranks", hardware.group.size},
                                      {"precision", hardware.precision},
                                      {"micro_batch", plan.pass_size},
                                      {"recompute", plan.recompute},
                                      {"pieces", plan.pieces},
                                      {"memory_bytes", plan.bytes},
                                      {"attention", attention},
                                      {"export", export_outlook(config, from)}});
  return 0;
}

}  // namespace heed
