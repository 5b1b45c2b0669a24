// The scores of held-out text: of the whole, of each source, of each position and of each token.
#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>
#include <numeric>

#include "data/files/csv.h"
#include "data/text/bpe.h"
#include "data/text/corpus.h"
#include "kernels/map.h"
#include "kernels/sum.h"
#include "train/tasks/language/language.h"

namespace heed {
namespace {

using nlohmann::ordered_json;

// By id. A special token has none, and neither has one whose spelling is not known.
std::vector<int64_t> bytes_of_tokens(const Vocabulary& vocabulary) {
  std::vector<int64_t> bytes(vocabulary.size);
  if (vocabulary.kind == Vocabulary::Kind::ids) return bytes;
  for (int32_t token = 0; token < vocabulary.size; ++token)
    bytes[token] = std::ssize(vocabulary.decode(token));
  for (const int32_t token : vocabulary.end_tokens) bytes[token] = 0;
  for (const int32_t token : vocabulary.bpe ? vocabulary.bpe->special : std::vector<int32_t>())
    bytes[token] = 0;
  return bytes;
}

int64_t bytes_spelt(const Tokens& tokens, int64_t begin, int64_t end, const std::vector<int64_t>& bytes) {
  constexpr int64_t kBlock = 1 << 16;
  int64_t total = 0;
  for (std::vector<int32_t> block; begin < end; begin += kBlock) {
    block.resize(std::min(kBlock, end - begin));
    tokens.read(begin, block);
    for (const int32_t token : block) total += bytes[token];
  }
  return total;
}

ordered_json scores_of(double loss, int64_t tokens, int64_t bytes) {
  ordered_json scores = {{"loss", loss}, {"perplexity", std::exp(loss)}};
  if (bytes > 0)
    scores["bits_per_byte"] =
        loss / std::numbers::ln2 * static_cast<double>(tokens) / static_cast<double>(bytes);
  scores["tokens"] = tokens;
  return scores;
}

// Over ranges of positions that end at 1, 2, 3, 4, 6, 8, 12 and so on, and so are alike in any context.
ordered_json loss_by_position(std::span<const double> losses, std::span<const double> targets) {
  ordered_json ranges;
  for (size_t begin = 0, end = 0; begin < losses.size(); begin = end) {
    end = std::min(losses.size(), begin + std::max<size_t>(1, std::bit_floor(begin) / 2));
    const double tokens = std::reduce(targets.begin() + begin, targets.begin() + end);
    if (tokens == 0) continue;
    ranges["up_to"].push_back(end);
    ranges["tokens"].push_back(std::llround(tokens));
    ranges["loss"].push_back(std::reduce(losses.begin() + begin, losses.begin() + end) / tokens);
  }
  return ranges;
}

}  // namespace

Score ModelOfSources::score(const std::vector<Tensor>& batch, const Pass& pass) const {
  if (pass.is_training()) return LanguageModel::score(batch, pass);
  const Tensor& targets = batch.at(1);
  const int64_t length = targets.size(1);
  const bool is_marked = batch.back().dtype() == DType::f32;
  const Tensor losses = Tensor::empty(targets.shape(), DType::f32, targets.device());
  const Tensor right = counts_right_ ? Tensor::empty({1}, DType::f32, targets.device()) : Tensor();
  Score result =
      score_into(losses.view({-1}), {batch.begin(), batch.end() - (is_marked ? 1 : 0)}, pass, right);
  result.results = {losses};
  result.sums = right;
  if (counts_right_) return result;
  result.sums = Tensor::zeros({marks_ + 2 * length}, DType::f32, targets.device());
  if (is_marked) {
    const Tensor of_examples = sum_to(losses, {targets.size(0), 1});
    copy(result.sums.slice(0, 0, marks_), sum_to(map(MapOp::multiply, batch.back(), of_examples), {marks_}));
  }
  copy(result.sums.slice(0, marks_, marks_ + length), sum_to(losses, {length}));
  copy(result.sums.slice(0, marks_ + length, marks_ + 2 * length), sum_to(are_scored(targets), {length}));
  return result;
}

ordered_json text_metrics(const Evaluation& evaluation, const Corpus& corpus, Split split, int64_t context) {
  if (corpus.is_labelled) {
    ordered_json scores = scores_of(evaluation.loss, evaluation.count, 0);
    scores["accuracy"] = evaluation.sums.at(0) / static_cast<double>(evaluation.count);
    return scores;
  }
  const std::vector<int64_t> bytes_by_id = bytes_of_tokens(corpus.vocabulary);
  const std::vector<TokenSource>& sources = corpus.sources[split];
  ordered_json by_source;
  int64_t end = 0, all_bytes = 0;
  for (size_t i = 0; i < sources.size(); ++i) {
    const int64_t begin = std::max<int64_t>(end, 1);  // The first token is not scored.
    end += sources[i].tokens;
    const int64_t bytes = bytes_spelt(corpus.tokens[split], begin, end, bytes_by_id);
    all_bytes += bytes;
    if (sources.size() > 1 && end > begin)
      by_source[sources[i].name] =
          scores_of(evaluation.sums.at(i) / static_cast<double>(end - begin), end - begin, bytes);
  }
  ordered_json scores = scores_of(evaluation.loss, evaluation.count, all_bytes);
  if (!by_source.is_null()) scores["sources"] = by_source;
  if (std::ssize(evaluation.sums) >= 2 * context) {
    const std::span positions = std::span(evaluation.sums).last(2 * context);
    scores["loss_by_position"] = loss_by_position(positions.first(context), positions.last(context));
  }
  return scores;
}

// A text's targets are numbered in turn, as a window that spans sources comes once for each. Those of
// examples go by their place in the contexts.
ResultsCsv log_probabilities(const Corpus& corpus) {
  const auto lines_of = [&corpus, index = int64_t{0}](const Batch& batch,
                                                      const std::vector<Tensor>& results) mutable {
    const bool is_spelt = corpus.vocabulary.kind != Vocabulary::Kind::ids;
    const std::vector<int32_t> ids = batch[1].to_vector<int32_t>();
    const std::vector<float> losses = results[0].to_vector<float>();
    std::string lines;
    for (int64_t i = 0; i < std::ssize(ids); ++i) {
      if (ids[i] != Windows::kUnscored || corpus.is_labelled) ++index;
      if (ids[i] == Windows::kUnscored) continue;
      lines += fmt::format("{},{},{},{},{}\n", index, i % batch[1].size(1) + 1, ids[i],
                           is_spelt ? csv_cell(corpus.vocabulary.decode(ids[i])) : "", -losses[i]);
    }
    return lines;
  };
  return {"index,position,id,token,log_probability\n", lines_of};
}

}  // namespace heed
