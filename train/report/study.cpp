// Which runs make a row, which row is best, and what is to be said about them.
#include "train/report/study.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "layers/attention/registry.h"

namespace heed {
namespace {

using Words = std::vector<std::string>;

// Bits per byte rank runs as the loss does, and are also comparable between tokenizers.
std::string ranking_metric(const Study& study) {
  const char* bits = "/validation/bits_per_byte";
  const auto lacks_bits = [&](const StudyRun& run) {
    return run.has_finished() && std::isnan(run.number(bits));
  };
  return std::ranges::any_of(study.runs, lacks_bits) ? "/validation/loss" : bits;
}

Statistics score_of(const SeedGroup& seeds, const std::string& metric) {
  return seeds.over([&](const StudyRun& run) { return run.number(metric); });
}

// Lower is better. A value at which one seed diverged must not win by the others.
std::tuple<bool, bool, double> rank_of(const SeedGroup& seeds, const std::string& metric) {
  const double mean = score_of(seeds, metric).mean;
  return {std::isnan(mean), seeds.finished() < std::ssize(seeds.runs), std::isnan(mean) ? 0 : mean};
}

// The config with each layer of softmax attention spelled as the flash attention that computes the same.
std::string plain_spelling(const StudyRun& run) {
  Config config = *run.config;
  config.run.dir.clear();
  if (!run.seed.empty()) config.run.seed = 0;
  const bool is_text = Registry<TaskKind>::at(config.task).causal;
  const int64_t context = is_text ? config_json(config)["data"].value("context", int64_t{0}) : 0;
  const std::vector<AttentionOptions> listed = std::exchange(config.model.attention, {});
  for (int64_t layer = 0; layer < config.model.layers; ++layer) {
    AttentionOptions options = listed[layer % listed.size()];
    const bool is_plain_window = options.kind == "neighborhood" && options.bias == BiasKind::none &&
                                 options.dilation == Shape{1} && options.stride == Shape{1} && context > 0;
    if (is_plain_window) options = with_default_window(options, {context});
    if (is_plain_window || options.kind == "full") options.kind = "flash";
    if (context > 0 && options.window.size() == 1 && options.window[0] >= context) options.window.clear();
    config.model.attention.push_back(options);
  }
  return config_yaml(config);
}

bool have_same_losses(const StudyRun& a, const StudyRun& b) {
  const auto losses = [](const StudyRun& run) {
    return run.history.train.series("", &LogPoint::step, &LogPoint::loss).y;
  };
  return a.number("/parameters") == b.number("/parameters") &&
         std::ranges::equal(losses(a), losses(b),
                            [](double x, double y) { return std::abs(x - y) <= 1e-5 * std::abs(x); });
}

std::string listed(Words words) {
  const std::string last = words.back();
  words.pop_back();
  return words.empty() ? last : fmt::format("{} and {}", fmt::join(words, "; "), last);
}

void add_same_model_notes(const std::vector<StudyRow>& rows, Words& notes) {
  Words spellings;
  for (const StudyRow& row : rows) {
    const StudyRun& run = row.tried[0].first();
    spellings.push_back(run.config ? plain_spelling(run) : "");
  }
  std::set<size_t> named;
  for (size_t i = 0; i < rows.size(); ++i) {
    Words same = {rows[i].label};
    bool is_certain = true;
    for (size_t j = i + 1; j < rows.size() && !named.contains(i); ++j) {
      const bool is_spelt_alike = !spellings[i].empty() && spellings[i] == spellings[j];
      if (!is_spelt_alike && !have_same_losses(rows[i].shown.first(), rows[j].shown.first())) continue;
      same.push_back(rows[j].label);
      named.insert(j);
      is_certain &= is_spelt_alike;
    }
    if (same.size() == 1) continue;
    notes.push_back(
        listed(same) +
        (is_certain ? " are the same model" : " have the same losses, and so seem to be the same model") +
        ": only their time, memory and rounding can differ.");
  }
}

void add_edge_notes(const Study& study, const std::vector<StudyRow>& rows, size_t key, Words& notes) {
  std::map<std::pair<std::string, bool>, Words> at_edge;  // by the value, and whether it is the lowest
  for (const StudyRow& row : rows) {
    std::vector<double> tried;
    tried.reserve(row.tried.size());
    for (const SeedGroup& seeds : row.tried)
      tried.push_back(number_in(seeds.first().values[key]).value_or(NAN));
    const std::string& best = row.shown.first().values[key];
    const Statistics range = statistics_of(tried);
    const bool is_edge =
        range.low < range.high && (number_in(best) == range.low || number_in(best) == range.high);
    if (is_edge && std::isfinite(score_of(row.shown, "/validation/loss").mean))
      at_edge[{best, number_in(best) == range.low}].push_back(row.label);
  }
  for (const auto& [edge, labels] : at_edge) {
    const std::string of = labels.size() < rows.size() ? " of " + listed(labels)
                           : rows.size() > 1           ? " of every row"
                                                       : "";
    notes.push_back(message("The best ", study.keys[key], of, " is ", edge.first,
                            ", at the edge of its list: a ", edge.second ? "lower" : "higher",
                            " one may be better."));
  }
}

void add_tie_note(const std::vector<StudyRow>& rows, const std::string& metric, Words& notes) {
  const auto best = std::ranges::find(rows, true, &StudyRow::is_best);
  if (best == rows.end()) return;
  const Statistics top = score_of(best->shown, metric);
  Words close;
  for (const StudyRow& row : rows) {
    const Statistics own = score_of(row.shown, metric);
    if (!row.is_best && own.mean - top.mean < own.deviation + top.deviation) close.push_back(row.label);
  }
  if (close.empty()) return;
  notes.push_back(message("The lead of ", best->label, " over ", listed(close),
                          " is within their deviations over the seeds, so it may be chance."));
}

}  // namespace

double StudyRun::number(const std::string& path) const {
  const nlohmann::ordered_json::json_pointer member(path);
  return summary.contains(member) && summary[member].is_number() ? summary[member].get<double>() : NAN;
}

std::string Study::label(const StudyRun& run, const std::function<bool(size_t)>& counts) const {
  Words parts;
  for (size_t i = 0; i < keys.size(); ++i) {
    // A name speaks for itself, and a number or a flag does not.
    const std::string& value = run.values[i];
    const bool is_bare = number_in(value) || value == "true" || value == "false" || value == "null";
    if (counts(i))
      parts.push_back(is_bare ? message(keys[i].substr(keys[i].rfind('.') + 1), ' ', value) : value);
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::set<int64_t> Study::contexts() const {
  std::set<int64_t> all;
  for (const StudyRun& run : runs) {
    for (const auto& scores : run.by_context) all.insert(scores.first);
  }
  return all;
}

std::optional<double> number_in(const std::string& value) {
  const std::optional<double> number =
      config::Value{.kind = config::Value::Kind::plain, .text = value}.number();
  return number && std::isfinite(*number) ? number : std::nullopt;
}

Statistics statistics_of(std::vector<double> values) {
  std::erase_if(values, [](double value) { return !std::isfinite(value); });
  if (values.empty()) return {};
  const auto count = static_cast<double>(values.size());
  const double mean = std::reduce(values.begin(), values.end()) / count;
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  return {mean, count > 1 ? std::sqrt(squares / (count - 1)) : NAN, std::ranges::min(values),
          std::ranges::max(values)};
}

int64_t SeedGroup::finished() const { return std::ranges::count_if(runs, &StudyRun::has_finished); }

Statistics SeedGroup::over(const std::function<double(const StudyRun&)>& number) const {
  std::vector<double> values;
  for (const StudyRun* run : runs) {
    if (run->has_finished()) values.push_back(number(*run));
  }
  return statistics_of(values);
}

std::vector<StudyRow> rows_of(const Study& study) {
  std::vector<StudyRow> rows;
  std::map<Words, size_t> places;
  for (const StudyRun& run : study.runs) {
    Words own = run.values;
    for (const size_t key : study.tuned) own[key].clear();
    const auto [place, is_new] = places.emplace(own, rows.size());
    if (is_new) rows.push_back({study.label(run, [&](size_t key) { return !study.tuned.contains(key); })});
    std::vector<SeedGroup>& tried = rows[place->second].tried;
    const auto same =
        std::ranges::find(tried, run.values, [](const SeedGroup& seeds) { return seeds.first().values; });
    (same == tried.end() ? tried.emplace_back() : *same).runs.push_back(&run);
  }
  const std::string metric = ranking_metric(study);
  for (StudyRow& row : rows)
    row.shown =
        std::ranges::min(row.tried, {}, [&](const SeedGroup& seeds) { return rank_of(seeds, metric); });
  const auto best =
      std::ranges::min_element(rows, {}, [&](const StudyRow& row) { return rank_of(row.shown, metric); });
  if (rows.size() > 1) best->is_best = std::isfinite(score_of(best->shown, metric).mean);
  return rows;
}

Words notes_on(const Study& study) {
  const std::vector<StudyRow> rows = rows_of(study);
  Words notes = study.notes;
  add_same_model_notes(rows, notes);
  for (const size_t key : study.tuned) add_edge_notes(study, rows, key, notes);
  add_tie_note(rows, ranking_metric(study), notes);
  return notes;
}

}  // namespace heed
