#include "train/tasks/language/language.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>
#include <utility>

#include "core/error.h"
#include "core/log.h"
#include "core/random.h"
#include "core/text.h"
#include "data/text/bpe.h"
#include "data/text/tokens.h"

namespace heed {
namespace {

// Sets the weights of all but the top_k likeliest tokens to 0, and then of all but the fewest that hold top_p
// of what is left.
void keep_likeliest(std::vector<double>& weights, const PredictOptions& settings) {
  std::vector<int32_t> order(weights.size());
  std::iota(order.begin(), order.end(), 0);
  const auto end =
      settings.top_k > 0 && settings.top_k < std::ssize(order) ? order.begin() + settings.top_k : order.end();
  const auto is_likelier = [&](int32_t a, int32_t b) {
    return std::tie(weights[a], b) > std::tie(weights[b], a);
  };
  std::nth_element(order.begin(), end - 1, order.end(), is_likelier);
  std::sort(order.begin(), end, is_likelier);
  double total = 0, held = 0;
  std::for_each(order.begin(), end, [&](int32_t token) { total += weights[token]; });
  auto next = order.begin();
  while (next != end && held < settings.top_p * total) held += weights[*next++];
  std::for_each(next, order.end(), [&](int32_t token) { weights[token] = 0; });
}

// `uniform` lies in [0, 1).
int32_t choose(const std::vector<float>& logits, const PredictOptions& settings, double uniform) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    throw Error("the model's output is not finite, so it cannot generate");
  }
  const auto best = std::ranges::max_element(logits);
  if (settings.temperature == 0) return static_cast<int32_t>(best - logits.begin());
  std::vector<double> weights;
  weights.reserve(logits.size());
  for (const double logit : logits) weights.push_back(std::exp((logit - *best) / settings.temperature));
  if (settings.top_k > 0 || settings.top_p < 1) keep_likeliest(weights, settings);
  std::partial_sum(weights.begin(), weights.end(), weights.begin());
  const auto chosen = std::upper_bound(weights.begin(), weights.end() - 1, uniform * weights.back());
  return static_cast<int32_t>(chosen - weights.begin());
}

// Whether no layer looks further back than it did in training, however long the text.
bool has_no_length_limit(const LanguageModel& model, const Config& config) {
  return has_relative_positions(config.model) &&
         model.carried_tokens().value_or(Carried::kAllTokens) < config.own.get<TextOptions>().context;
}

// Writes what later bytes cannot change: they may complete a character, or turn a CR into a line end.
void write_settled(std::string& pending, std::ostream& out) {
  constexpr size_t kLongestCharacter = 4;
  std::string_view rest = pending;
  while (!rest.empty() && rest != "\r") {
    const Decoded next = decode_utf8(rest);
    if (!next.valid && rest.size() < kLongestCharacter) break;
    if (!rest.starts_with("\r\n")) out << printable(rest.substr(0, next.bytes));
    rest.remove_prefix(next.bytes);
  }
  pending.erase(0, pending.size() - rest.size());
  out.flush();
}

}  // namespace

NextLogits reader_of(const LanguageModel& model, Device device, const Config& config,
                     std::optional<int32_t> separator) {
  const int64_t context =
      has_no_length_limit(model, config) ? Carried::kAllTokens : config.own.get<TextOptions>().context;
  const bool is_cached = config.own.get<PredictOptions>().cache && model.carried_tokens();
  return [=, &model, carried = Carried(), cached_start = int64_t{0}](std::span<const int32_t> text) mutable {
    const auto on_device = [&](std::span<const int32_t> row) {
      return Tensor::from(std::vector(row.begin(), row.end()), {1, std::ssize(row)}, device);
    };
    // Every move of the window makes the cache useless, so it moves by a quarter at a time.
    const int64_t start =
        std::ssize(text) <= context ? 0 : round_up(std::ssize(text) - context, ceil_div(context, 4));
    const std::span window = text.subspan(start);
    if (!is_cached) {
      std::vector<int32_t> documents(window.size());
      if (separator) number_documents(documents, window, *separator);
      return model.next_logits(on_device(window), separator ? on_device(documents) : Tensor())
          .to_vector<float>();
    }
    if (std::exchange(cached_start, start) != start) carried = {};
    // Only the last token's document matters, but the positions count those before it.
    for (int64_t i = std::max<int64_t>(carried.position, 1); i < std::ssize(window); ++i) {
      if (window[i - 1] == separator) carried = {.position = i};
    }
    return model.next_logits(on_device(window.subspan(carried.position)), {}, &carried).to_vector<float>();
  };
}

void generate(const Config& config, const Vocabulary& vocabulary, const NextLogits& next_logits,
              std::string_view prompt, std::ostream& out) {
  const auto& settings = config.own.get<PredictOptions>();
  std::string pending;
  const auto metaspace = vocabulary.bpe ? vocabulary.bpe->metaspace : std::nullopt;
  const bool is_first_space_added =
      metaspace && metaspace->marks_text && (metaspace->marks_twice || !prompt.starts_with(' '));
  bool is_first = true;
  const auto write = [&](int32_t token) {
    if (vocabulary.kind == Vocabulary::Kind::ids && !is_first) pending += ' ';
    pending += vocabulary.decode(token);
    if (std::exchange(is_first, false) && pending.starts_with(' ') && is_first_space_added)
      pending.erase(0, 1);
    write_settled(pending, out);
  };

  const std::vector<int32_t> given = vocabulary.encode(prompt);
  std::vector<int32_t> tokens = vocabulary.prefix();
  if (starts_with(given, tokens)) tokens.clear();  // as in a prompt from a chat template
  for (const int32_t token : given) write(tokens.emplace_back(token));
  if (tokens.empty()) tokens.push_back(vocabulary.start_token());
  for (int64_t i = 0; i < settings.tokens && out.good(); ++i) {
    const uint64_t bits = philox(config.run.seed, 0, random_site("generation"), i).double_word(0);
    const double uniform = static_cast<double>(bits >> 11) * 0x1p-53;
    tokens.push_back(choose(next_logits(tokens), settings, uniform));
    if (settings.stop && std::ranges::count(vocabulary.end_tokens, tokens.back()) > 0) break;
    write(tokens.back());
  }
  out << printable(pending) << '\n';
}

}  // namespace heed
