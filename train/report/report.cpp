#include "train/report/report.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/log.h"
#include "kernels/map.h"
#include "layers/attention/registry.h"
#include "train/config/types.h"
#include "train/report/page.h"

namespace heed {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kRestAfterView = 100;  // times as long as it took
constexpr int64_t kShownLayers = 3, kShownHeads = 4, kShownTokens = 256;

Batch first_example(const Dataset& data, Device device) {
  Batch batch = empty_batch(data.fields(), 1, Device::cpu);
  data.read(0, example_in(batch, 0));
  for (Tensor& field : batch) field = field.to(device);
  return batch;
}

// Of the first, the middle and the last of the layers that have their weights in memory.
std::vector<Figure> attention_maps(Engine& engine, const Dataset& data) {
  std::vector<std::string> layers;
  for (const AttentionReport& layer : engine.plan().attention) {
    if (kind_of_attention(layer.options.kind).shows_weights) layers.push_back(layer.name);
  }
  std::vector<Figure> maps;
  if (layers.empty()) return maps;
  engine.with_model([&](const LoadedModel& loaded) {
    NamedTensors weights;
    loaded.model.score(first_example(data, loaded.device), {.attention_weights = &weights});
    const int64_t last = std::ssize(layers) - 1, shown = std::min(last + 1, kShownLayers);
    for (int64_t i = 0; i < shown; ++i) {
      const std::string& name = layers[i * last / std::max<int64_t>(shown - 1, 1)];
      const Tensor heads = weights.at(name).select(0, 0);
      const int64_t rows = std::min(heads.size(1), kShownTokens),
                    columns = std::min(heads.size(2), kShownTokens);
      for (int64_t head = 0; head < std::min(heads.size(0), kShownHeads); ++head) {
        const Tensor corner = heads.select(0, head).slice(0, 0, rows).slice(1, 0, columns);
        const std::vector<float> values = contiguous(cast(corner, DType::f32)).to_vector<float>();
        const Matrix matrix = {rows,
                               columns,
                               {values.begin(), values.end()},
                               message(columns, " keys"),
                               message(rows, " queries")};
        maps.push_back({message(name, ", head ", head), matrix});
      }
    }
  });
  return maps;
}

// The metrics that are single numbers. Either object may be null.
std::string scores_table(const Json& validation, const Json& test) {
  TextTable table = {{""}};
  for (const auto& [split, metrics] : {std::pair("validation", &validation), std::pair("test", &test)}) {
    if (!metrics->is_object()) continue;
    table.push_back({split});
    for (const auto& [name, value] : metrics->items()) {
      if (value.is_structured()) continue;
      if (table.size() == 2) table.front().push_back(name);
      table.back().push_back(value.is_number_float() ? fmt::format("{:.5g}", value.get<double>())
                                                     : value.dump());
    }
  }
  return table.size() > 1 ? html_table(table) : "";
}

std::string rewind_text(Json& entry) {
  std::string text =
      message("Rewound from step ", entry["from_step"].dump(), " to step ", entry["step"].dump());
  for (const auto& [key, change] : entry["changes"].items()) {
    const auto side = [&values = change](const char* name) {
      return values.contains(name) && values[name].is_string() ? values[name].template get<std::string>()
                                                               : "?";
    };
    text += message("; ", key, " was ", side("before"), " and is then ", side("after"));
  }
  return text + '.';
}

constexpr size_t kMostLogPoints = 512;

LogPoint merged(LogPoint a, const LogPoint& b) {
  a.lines += b.lines;
  for (const auto member :
       {&LogPoint::step, &LogPoint::seconds, &LogPoint::loss, &LogPoint::lr, &LogPoint::step_ms}) {
    a.*member += (b.*member - a.*member) * b.lines / a.lines;
  }
  return a;
}

}  // namespace

void RunReport::attempt(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    if (!std::exchange(has_warned_, true)) warn(message(kReportFile, " is not up to date: ", error.what()));
  }
}

void RunReport::draw_view(const std::string& of, const Evaluation& validation) {
  const Clock::time_point start = Clock::now();
  const Dataset* held_out = run_.task.dataset(Split::validation);
  const Dataset& data = held_out != nullptr ? *held_out : *run_.task.dataset(Split::train);
  view_.clear();
  attempt([&] {
    engine_.with_model([&](const LoadedModel& loaded) {
      view_ += html_figures("The model at " + of, run_.task.figures(loaded, validation));
    });
  });
  attempt(
      [&] { view_ += html_figures("Attention on one example, at " + of, attention_maps(engine_, data)); });
  const Clock::time_point end = Clock::now();
  next_view_ = end + kRestAfterView * (end - start);
}

void RunReport::write() {
  attempt([&] {
    const TrainingState& state = run_.state;
    history_.read(folder_.location());
    const auto losses = [&](const char* label, double LogPoint::*x) {
      Lines lines = {label, {history_.train.series("train", x, &LogPoint::loss)}};
      if (state.validated_step > 0)
        lines.series.push_back(history_.validation.series("validation", x, &LogPoint::loss));
      return lines;
    };
    // A process that only finishes a run has counted no step.
    const double per_step = per_step_ > 0 ? per_step_ : static_cast<double>(run_.config.train.batch);
    const std::vector<Figure> curves = {
        {"Loss by step", losses("step", &LogPoint::step)},
        {"Loss by time", losses("seconds of training", &LogPoint::seconds)},
        {"Learning rate", Lines{"step", {history_.train.series("", &LogPoint::step, &LogPoint::lr)}}},
        {message("Throughput, in ", per_step_ > 0 ? run_.task.unit() : "examples", " a second"),
         Lines{"step", {history_.train.throughput("", per_step)}}}};
    const std::string standing = fmt::format(
        "Step {} of {}{}. {} parameters and {} on {}.", state.step, state.steps,
        state.best_metrics.is_null() ? "" : message(", best at ", state.best_step), engine_.plan().parameters,
        config::bytes_text(engine_.peak_memory_bytes()), hardware_.description);
    std::string body = html_paragraph(standing);
    for (const std::string& rewind : history_.rewinds) body += html_paragraph(rewind);
    body += scores_table(state.best_metrics, test_) + html_figures("Curves", curves) + view_ +
            html_figures("Config", {{"", config_yaml(run_.config)}});
    folder_.write([&](const std::filesystem::path& run) { save_page(run, body); });
  });
}

void RunReport::update(const Evaluation& validation) {
  if (run_.state.step == run_.state.steps) return;  // finish() follows
  if (Clock::now() >= next_view_) draw_view(message("step ", run_.state.step), validation);
  write();
}

void RunReport::finish(const Evaluation& validation, const Json& test) {
  test_ = test;
  write();  // first, as the view may take long enough to be interrupted
  draw_view(message("its best step, ", run_.state.best_step), validation);
  write();
}

void Curve::add(const LogPoint& point) {
  if (!points_.empty() && points_.back().lines < lines_per_point_) {
    points_.back() = merged(points_.back(), point);
    return;
  }
  if (points_.size() == kMostLogPoints) {
    for (size_t i = 0; i < kMostLogPoints / 2; ++i) points_[i] = merged(points_[2 * i], points_[2 * i + 1]);
    points_.resize(kMostLogPoints / 2);
    lines_per_point_ *= 2;
  }
  points_.push_back(point);
}

void Curve::time_by(const Curve& train) {
  if (train.points_.empty()) return;
  for (LogPoint& point : points_) {
    const auto after = std::ranges::lower_bound(train.points_, point.step, {}, &LogPoint::step);
    const LogPoint before = after == train.points_.begin() ? LogPoint{} : after[-1];
    const double pace = after == train.points_.end()
                            ? before.step_ms / 1000
                            : (after->seconds - before.seconds) / (after->step - before.step);
    point.seconds = before.seconds + pace * (point.step - before.step);
  }
}

Series Curve::series(std::string name, double LogPoint::*x, double LogPoint::*y) const {
  Series result = {std::move(name)};
  for (const LogPoint& point : points_) {
    result.x.push_back(point.*x);
    result.y.push_back(point.*y);
  }
  return result;
}

Series Curve::throughput(std::string name, double per_step) const {
  Series result = series(std::move(name), &LogPoint::step, &LogPoint::step_ms);
  for (double& value : result.y) value = 1000 * per_step / value;
  return result;
}

void History::read(const std::filesystem::path& run) {
  read_log(run / "metrics.jsonl", bytes_read_, [this](Json& entry, uintmax_t end) {
    bytes_read_ = end;
    const auto number = [&](const char* name) {
      return entry[name].is_number() ? entry[name].get<double>() : NAN;
    };
    LogPoint point = {
        .step = number("step"), .loss = number("loss"), .lr = number("lr"), .step_ms = number("step_ms")};
    if (std::isfinite(point.step_ms)) {
      seconds_ += (point.step - step_) * point.step_ms / 1000;
      step_ = point.step;
    }
    point.seconds = seconds_;
    if (entry["split"] == "rewind") rewinds.push_back(rewind_text(entry));
    if (entry["split"] == "train") train.add(point);
    if (entry["split"] == "validation") validation.add(point);
    return true;
  });
  validation.time_by(train);
}

}  // namespace heed
