// What the files of `task: language` share.
#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <ostream>
#include <span>
#include <variant>

#include "data/text/tokens.h"
#include "data/text/vocabulary.h"
#include "layers/models/language_model.h"
#include "train/tasks/task.h"

namespace heed {

// A token, by its id or by its text.
using TokenName = std::variant<int64_t, std::string>;

struct TextOptions {
  int64_t context = 128;
  std::string tokenizer = "bytes";            // or chars, or the absolute path of a tokenizer.json
  std::optional<int64_t> vocabulary;          // of token shards
  std::optional<TokenName> separator;         // closes a document
  std::optional<std::string> field = "text";  // of JSON; without it that is plain text
  Windows::Order order = Windows::Order::random;
  std::vector<double> mixture;  // a weight for each entry of data.path, or none
};

// Whether a token's result stays the same when the text is shifted along the context.
inline bool has_relative_positions(const TransformerOptions& model) {
  return (model.positions == PositionKind::rotary || model.positions == PositionKind::none) &&
         !model.has_learned_bias();
}

// How `predict`, and the sample at the end of training, generate text.
struct PredictOptions {
  int64_t tokens = 256;
  double temperature = 0.8;  // 0: always the likeliest token
  int64_t top_k = 0;         // 0: no limit
  double top_p = 1;
  bool stop = true;  // at the token that ends a text
  bool cache = true;
};

// In evaluation it also sums the loss of each of `marks` sources, where the examples are MarkedWindows; then
// the loss at each position, and then the targets at each. One that `counts_right` has only that count.
class ModelOfSources : public LanguageModel {
 public:
  ModelOfSources(Parameters& parameters, const TransformerOptions& options, int64_t vocabulary,
                 int64_t context, int64_t marks, bool counts_right = false)
      : LanguageModel(parameters, options, vocabulary, context), marks_(marks), counts_right_(counts_right) {}

  Score score(const std::vector<Tensor>& batch, const Pass& pass) const override;

 private:
  int64_t marks_;
  bool counts_right_;
};

struct Corpus;
nlohmann::ordered_json text_metrics(const Evaluation& evaluation, const Corpus& corpus, Split split,
                                    int64_t context);

// A line for each scored target.
ResultsCsv log_probabilities(const Corpus& corpus);

RecipeDefaults modern_recipe(const Config& config);

// The logits of the token that follows a text.
using NextLogits = std::function<std::vector<float>(std::span<const int32_t>)>;

// For one text, which each call must have made longer. The logits depend on that text alone, and
// predict.cache changes only how much of it is read again. docs/pretrained.md says how much the model sees.
NextLogits reader_of(const LanguageModel& model, Device device, const Config& config,
                     std::optional<int32_t> separator);

// Writes the prompt and up to predict.tokens more as they come, then a line feed, all safe on a terminal.
void generate(const Config& config, const Vocabulary& vocabulary, const NextLogits& next_logits,
              std::string_view prompt, std::ostream& out);

// A vocabulary in the forms in which it is stored.
std::string_view name_of(Vocabulary::Kind kind);

nlohmann::ordered_json assets_of(const Vocabulary& vocabulary);
int64_t stored_context(const nlohmann::ordered_json& assets);
int64_t stored_vocabulary_size(const nlohmann::ordered_json& assets);
// Refusals of a tokenizer.json in them start with `tokenizer_name`.
Vocabulary stored_vocabulary(const nlohmann::ordered_json& assets, const std::string& tokenizer_name);

// A tokenizer.json that gives the same ids. The ids of shards have none.
std::optional<std::string> tokenizer_file_of(const Vocabulary& vocabulary);

}  // namespace heed
