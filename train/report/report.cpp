#include "train/report/report.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/log.h"
#include "kernels/map.h"
#include "layers/attention/registry.h"
#include "train/config/types.h"
#include "train/report/page.h"

namespace heed {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kRestAfterView = 100;  // times as long as it took
constexpr int64_t kShownLayers = 3, kShownHeads = 4, kShownTokens = 256, kLabelledTokens = 32;

struct AttentionMaps {
  std::vector<Figure> whole, labelled;
};

Matrix corner_of(const Tensor& weights, int64_t side) {
  const int64_t rows = std::min(weights.size(0), side), columns = std::min(weights.size(1), side);
  const Tensor corner = weights.slice(0, 0, rows).slice(1, 0, columns);
  const std::vector<float> values = contiguous(cast(corner, DType::f32)).to_vector<float>();
  return {
      rows, columns, {values.begin(), values.end()}, message(columns, " keys"), message(rows, " queries")};
}

// Of the first, the middle and the last of the layers that have their weights in memory.
AttentionMaps attention_maps(Engine& engine, const Task& task, const Dataset& data) {
  std::vector<std::string> layers;
  for (const AttentionReport& layer : engine.plan().attention) {
    if (kind_of_attention(layer.options.kind).shows_weights) layers.push_back(layer.name);
  }
  AttentionMaps maps;
  if (layers.empty()) return maps;
  Batch batch = empty_batch(data.fields(), 1, Device::cpu);
  const Example example = example_in(batch, 0);
  data.read(0, example);
  engine.with_model([&](const LoadedModel& loaded) {
    NamedTensors weights;
    Batch on_device = batch;
    for (Tensor& field : on_device) field = field.to(loaded.device);
    loaded.model.score(on_device, {.attention_weights = &weights});
    const int64_t last = std::ssize(layers) - 1, shown = std::min(last + 1, kShownLayers);
    for (int64_t i = 0; i < shown; ++i) {
      const std::string& name = layers[i * last / std::max<int64_t>(shown - 1, 1)];
      const Tensor heads = weights.at(name).select(0, 0);
      for (int64_t head = 0; head < std::min(heads.size(0), kShownHeads); ++head) {
        const std::string title = message(name, ", head ", head);
        Matrix start = corner_of(heads.select(0, head), kLabelledTokens);
        for (int64_t place = 0; place < start.rows; ++place)
          start.tokens.push_back(task.token_name(example, place));
        if (std::ranges::count(start.tokens, "") < start.rows) maps.labelled.push_back({title, start});
        maps.whole.push_back({title, corner_of(heads.select(0, head), kShownTokens)});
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
      const Json& first = (validation.is_object() ? validation : test).value(name, value);
      table.back().push_back(value.is_number_float() && first.is_number()
                                 ? column_format({first.get<double>()})(value)
                                 : value.dump());
    }
  }
  return table.size() > 1 ? html_table(table) : "";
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
  view_ = opening_ = "";
  attempt([&] {
    engine_.with_model([&](const LoadedModel& loaded) {
      const std::vector<Figure> figures = run_.task.figures(loaded, validation);
      const bool opens = std::ranges::any_of(figures, &Figure::opens_report);
      (opens ? opening_ : view_) = html_figures("The model at " + of, figures);
    });
  });
  attempt([&] {
    const AttentionMaps maps = attention_maps(engine_, run_.task, data);
    view_ += html_figures("Attention on one example, at " + of, maps.whole) +
             html_figures("The same for its first tokens", maps.labelled);
  });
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
      lines.late = x == &LogPoint::seconds;
      return lines;
    };
    const auto by_step = [&](double LogPoint::*y) {
      Lines lines = {"step", {history_.train.series("", &LogPoint::step, y)}};
      lines.log_y = y == &LogPoint::grad_norm;
      if (lines.log_y) lines.y_label = "gradient norm";
      return lines;
    };
    std::vector<Figure> curves = {
        {"Loss by step", losses("step", &LogPoint::step)},
        {"Loss by time", losses("seconds of training", &LogPoint::seconds)},
        {"Learning rate", by_step(&LogPoint::lr)},
        history_.unit.empty()
            ? Figure{"Milliseconds a step", by_step(&LogPoint::step_ms)}
            : Figure{message("Throughput, in ", history_.unit, " a second"), by_step(&LogPoint::throughput)},
        {"Gradient norm", by_step(&LogPoint::grad_norm)}};
    if (const Series positions = positions_in(state.best_metrics); !positions.x.empty()) {
      curves.push_back({"Validation loss by position",
                        Lines{.x_label = "position in the window", .series = {positions}, .log_x = true}});
    }
    const std::string standing = fmt::format(
        "Step {} of {}{}. {} parameters and {} on {}.", state.step, state.steps,
        state.best_metrics.is_null() ? "" : message(", best at ", state.best_step), engine_.plan().parameters,
        config::bytes_text(engine_.peak_memory_bytes()), hardware_.description);
    std::string body = html_paragraph(standing);
    for (const std::string& rewind : history_.rewinds) body += html_paragraph(rewind);
    body += opening_ + scores_table(state.best_metrics, test_) + html_figures("Curves", curves) + view_ +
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

}  // namespace heed
