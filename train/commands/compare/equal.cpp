// `compare --equal parameters`. The MLP's width is what changes: it is no part of the attention, and it moves
// the count in the smallest steps.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "train/commands/compare/compare.h"
#include "train/loop/loop.h"
#include "train/run/pretrained/pretrained.h"

namespace heed {
namespace {

using Words = std::vector<std::string>;

constexpr double kTolerance = 0.01;

Words with_mlp_width(Words overrides, int64_t width) {
  overrides.push_back(message("model.mlp_width=", width));
  return overrides;
}

int64_t count_parameters(const std::filesystem::path& file, const Words& overrides) {
  std::optional<StoredModel> from;
  Config config = load_config(file, overrides, &from);
  const std::unique_ptr<Task> task = prepare_training(config, from);
  Parameters parameters;
  task->model_spec().build_model(parameters);
  return parameters.count();
}

// Each row stays within half the tolerance of the target, so any two are within all of it. A rounder width is
// faster on a GPU.
int64_t width_for(int64_t width, double missing, double per_unit, double target) {
  const double exact = static_cast<double>(width) + missing / per_unit;
  for (const int64_t multiple : {64, 32, 16, 8}) {
    const int64_t rounded = std::llround(exact / static_cast<double>(multiple)) * multiple;
    if (rounded > 0 && std::abs(static_cast<double>(rounded) - exact) * per_unit <= kTolerance / 2 * target)
      return rounded;
  }
  return std::max<int64_t>(1, std::llround(exact));
}

// The count as it is, and the width and count that meet the target. A target of 0 asks for no change.
nlohmann::json fit_model(const std::filesystem::path& file, const Words& overrides, int64_t width,
                         int64_t target) {
  const int64_t before = count_parameters(file, overrides);
  const auto misses = [&](int64_t count, double share) {
    return static_cast<double>(std::abs(count - target)) > share * static_cast<double>(target);
  };
  if (target == 0 || !misses(before, kTolerance / 2)) return {before, width, before};
  const int64_t per_unit = count_parameters(file, with_mlp_width(overrides, width + 1)) - before;
  if (per_unit > 0) {
    width = width_for(width, static_cast<double>(target - before), static_cast<double>(per_unit),
                      static_cast<double>(target));
  }
  const int64_t after = count_parameters(file, with_mlp_width(overrides, width));
  require(!misses(after, kTolerance), "--equal parameters: no model.mlp_width brings its ", before,
          " parameters within 1% of the first value's ", target, "; at ", width, " it has ", after,
          after > target ? ". List the largest model first" : "");
  return {before, width, after};
}

}  // namespace

void equalize_parameters(const std::filesystem::path& config, ComparisonPlan& plan) {
  Study& study = plan.study;
  const auto shapes_model = [&](size_t key) {
    const std::string name = full_name_of(study.keys[key]);
    require(name != "model.mlp_width", "--equal parameters sets model.mlp_width, so that cannot list values");
    return !name.starts_with("optimizer.") && !name.starts_with("train.") && !name.starts_with("run.");
  };
  struct Fit {
    int64_t width = 0;
    std::string fault;
  };
  std::map<std::string, Fit> fits;  // by the model's label
  int64_t target = 0;
  for (size_t i = 0; i < study.runs.size(); ++i) {
    StudyRun& run = study.runs[i];
    if (!run.config) continue;
    const std::string label = study.label(run, shapes_model);
    const int64_t own_width = run.config->model.mlp_width;
    const auto [place, is_new] = fits.try_emplace(label);
    Fit& fit = place->second;
    try {
      if (is_new) {
        const auto [before, width, after] = ask_child([&] {
                                              return fit_model(config, plan.overrides[i], own_width, target);
                                            }).get<std::array<int64_t, 3>>();
        fit.width = width;
        if (target == 0) {
          target = before;
          study.notes.push_back(message("Equal parameters: the aim is ", target,
                                        label.empty() ? "" : ", as " + label + " has", '.'));
        } else if (width != own_width) {
          study.notes.push_back(
              fmt::format("{} gets model.mlp_width {} in place of {}, and so {} parameters in place of {}.",
                          label, width, own_width, after, before));
        }
      }
    } catch (const InputError& error) {
      fit.fault = error.what();
    }
    run.error = fit.fault;
    if (!fit.fault.empty() || fit.width == own_width) continue;
    plan.overrides[i] = with_mlp_width(plan.overrides[i], fit.width);
    run.config->model.mlp_width = fit.width;
  }
}

}  // namespace heed
