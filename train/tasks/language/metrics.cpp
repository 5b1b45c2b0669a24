// The scores of held-out text: of the whole, and of each source.
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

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

}  // namespace

Score ModelOfSources::score(const std::vector<Tensor>& batch, const Pass& pass) const {
  if (pass.is_training() || marks_ == 0) return LanguageModel::score(batch, pass);
  const Tensor& targets = batch.at(1);
  const bool is_marked = batch.back().dtype() == DType::f32;
  const Tensor marks =
      is_marked ? batch.back() : Tensor::zeros({targets.size(0), marks_}, DType::f32, targets.device());
  const Tensor losses = Tensor::empty({targets.count()}, DType::f32, targets.device());
  Score result = score_into(losses, {batch.begin(), batch.end() - (is_marked ? 1 : 0)}, pass);
  const Tensor of_examples = sum_to(losses.view(targets.shape()), {targets.size(0), 1});
  result.sums = sum_to(map(MapOp::multiply, marks, of_examples), {marks_});
  return result;
}

ordered_json text_metrics(const Evaluation& evaluation, const Corpus& corpus, Split split) {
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
  return scores;
}

}  // namespace heed
