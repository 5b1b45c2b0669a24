// The task that predicts each next token of a text.
#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <sstream>

#include "core/log.h"
#include "data/files/output_file.h"
#include "data/text/bpe.h"
#include "data/text/corpus.h"
#include "data/text/tokens.h"
#include "layers/language_model.h"
#include "train/config/task_kind.h"
#include "train/run/pretrained/pretrained.h"
#include "train/tasks/generate.h"
#include "train/tasks/language_assets.h"
#include "train/tasks/task.h"

namespace heed {
namespace {

using nlohmann::ordered_json;
using Kind = Vocabulary::Kind;
using Reads = TaskRequest::Reads;

// bytes, chars, or the path of a tokenizer.json or of its folder. As a Word, a slip gets a suggestion.
struct TokenizerName : config::Word {
  std::string expected() const { return Word::expected() + ", or the path of a tokenizer.json"; }
  std::optional<std::string> read(const config::Value& value) const {
    if (std::optional<std::string> word = Word::read(value)) return word;
    std::optional<std::string> path = config::Path::read(value);
    std::error_code ignored;
    if (path && std::filesystem::is_directory(*path, ignored)) return *path + "/tokenizer.json";
    return value.text.find_first_of("./") != std::string::npos ? path : std::nullopt;
  }
};

struct FieldName {
  static std::string expected() { return "the name of a field"; }
  static std::optional<std::string> read(const config::Value& value) {
    return value.is_scalar() ? std::optional(value.text) : std::nullopt;
  }
  static config::Value write(const std::string& name) { return config::Word::write(name); }
};

int32_t separator_id(const TokenName& name, const Vocabulary& vocabulary) {
  if (const auto* id = std::get_if<int64_t>(&name)) {
    require(*id < vocabulary.size, "data.separator is the id ", *id, ", but the ids go up to ",
            vocabulary.size - 1, "; give one of those");
    return static_cast<int32_t>(*id);
  }
  const auto& text = std::get<std::string>(name);
  if (const std::optional<int32_t> id = vocabulary.find(text)) return *id;
  refuse("data.separator is '", config::shown(text), "', but ",
         vocabulary.kind == Kind::ids
             ? message("shards do not spell their tokens; give an id without quotes, such as ",
                       vocabulary.start_token())
             : message("must be one ",
                       vocabulary.kind == Kind::chars   ? "character of the training text"
                       : vocabulary.kind == Kind::bytes ? "byte"
                                                        : "token",
                       R"(, such as "\n" in double quotes, or a token's id)"));
}

void warn_if_absent(int32_t separator, const Tokens& tokens) {
  constexpr int64_t kMostSearched = 1 << 22;
  std::vector<int32_t> first(std::min(tokens.size(), kMostSearched));
  tokens.read(0, first);
  if (std::ranges::find(first, separator) != first.end()) return;
  warn(message("data.separator, id ", separator, ", is not among the first ", first.size(),
               " training tokens, so they are all one document"));
}

CorpusOptions corpus_options(const Config& config, const TaskRequest& request) {
  const DataConfig& data = config.data;
  CorpusOptions options = {.sources = {.paths = {.train = data.paths}, .output = config.run.dir},
                           .tokenizer = data.tokenizer == "chars" ? Kind::chars : Kind::bytes,
                           .shard_vocabulary = data.vocabulary,
                           .field = data.field};
  if (data.separator) {
    const auto* id = std::get_if<int64_t>(&*data.separator);
    if (id == nullptr) options.record_end = std::get<std::string>(*data.separator);
    if (id != nullptr && options.tokenizer == Kind::bytes)
      options.record_end = std::string(1, static_cast<char>(*id));
  }
  if (request.reads == Reads::other_data) return options;
  options.sources.download = data.download;
  options.sources.paths.validation = data.validation.paths;
  options.sources.paths.test = data.test.paths;
  options.validation_share = data.validation.fraction;
  options.test_share = data.test.fraction;
  return options;
}

class LanguageTask : public Task {
 public:
  LanguageTask(Config config, const TaskRequest& request)
      : config_(std::move(config)), trained_context_(config_.data.context) {
    CorpusOptions options = corpus_options(config_, request);
    if (request.assets != nullptr) {
      restore(*request.assets, options);
    } else if (!config_.from.empty()) {
      inherit(open_pretrained(config_), options);
    }
    const std::string& tokenizer = config_.data.tokenizer;
    if (!options.trained && tokenizer.starts_with('/')) {
      options.trained =
          bpe_vocabulary(std::string(MappedFile::open(tokenizer).bytes()), tokenizer,
                         options.model_vocabulary ? options.model_vocabulary : config_.data.vocabulary);
    }
    if (options.trained) {
      set_separator(*options.trained);
      corpus_.vocabulary = *options.trained;
    }
    require(request.reads != Reads::one_split || has(request.split),
            "this run has no such split: ", key_of(request.split),
            " was not set; score other text with data.path=FILE");
    if (request.reads != Reads::nothing) corpus_ = read_corpus(options);
    set_separator(corpus_.vocabulary);
    if (options.model_vocabulary && !options.trained && corpus_.vocabulary.kind == Kind::bytes)
      warn("model.from has no tokenizer.json, so the text is read as bytes; data.tokenizer can name one");
    if (request.reads == Reads::other_data) {
      std::swap(corpus_.tokens.train, corpus_.tokens.test);
      add_scored(Split::test, "data.path");
    } else if (request.reads == Reads::one_split) {
      add_scored(request.split, key_of(request.split));
    } else if (request.reads == Reads::training_data) {
      add_training();
    }
  }

  ModelSpec model_spec() const override {
    const bool has_table =
        config_.model.positions == PositionKind::learned || config_.model.has_learned_bias();
    return {
        .build_model =
            [this, context = has_table ? trained_context_ : config_.data.context](Parameters& parameters) {
              return std::make_unique<LanguageModel>(parameters, config_.model, corpus_.vocabulary.size,
                                                     context);
            },
        .fields = Windows::fields_for(config_.data.context, config_.data.separator.has_value())};
  }

  const Dataset* dataset(Split split) const override { return datasets_[split].get(); }

  ordered_json describe_data() const override {
    const auto& [train, validation, test] = corpus_.tokens;
    return {{"files", corpus_.stamps.size()},
            {"tokenizer", name_of(corpus_.vocabulary.kind)},
            {"vocabulary", corpus_.vocabulary.size},
            {"tokens", corpus_.size()},
            {"train_tokens", train.size()},
            {"validation_tokens", validation.size()},
            {"test_tokens", test.size()}};
  }

  ordered_json fingerprint() const override {
    std::vector<FileStamp> stamps = corpus_.stamps;
    if (const auto& bpe = corpus_.vocabulary.bpe)
      stamps.push_back({Split::train, "the tokenizer", std::ssize(bpe->file), checksum(bpe->file)});
    return fingerprint_of(stamps);
  }

  ordered_json assets() const override {
    ordered_json result = assets_of(corpus_.vocabulary);
    result["context"] = trained_context_;
    if (!published_.is_null()) result["published"] = published_;
    return result;
  }

  ordered_json metrics(const Evaluation& evaluation) const override {
    return {
        {"loss", evaluation.loss}, {"perplexity", std::exp(evaluation.loss)}, {"tokens", evaluation.count}};
  }

  std::string unit() const override { return "tokens"; }

  void predict(Engine& engine, const std::string& input, std::ostream& out) const override {
    continue_text(engine, config_, input, out);
  }

  void sample(Engine& engine, std::ostream& out) const override { predict(engine, "", out); }

  std::vector<Figure> figures(Engine& engine, const Evaluation& /*validation*/) const override {
    Config brief = config_;
    brief.predict.tokens = std::min(brief.predict.tokens, PredictConfig().tokens);
    std::ostringstream text;
    continue_text(engine, brief, "", text);
    return {{"A sample", text.str()}};
  }

 private:
  void continue_text(Engine& engine, const Config& config, const std::string& prompt,
                     std::ostream& out) const {
    const auto& model = dynamic_cast<const LanguageModel&>(engine.model());
    const NextLogits next_logits = reader_of(model, engine.device(), config, corpus_.vocabulary.separator);
    engine.with_scratch([&] { generate(config, corpus_.vocabulary, next_logits, prompt, out); });
  }

  void restore(const ordered_json& assets, CorpusOptions& options) {
    options.trained = stored_vocabulary(assets, config_.data.tokenizer);
    keep_context(assets.at("context"));
  }

  void inherit(const Pretrained& source, CorpusOptions& options) {
    const int64_t size = source.assets.at("vocabulary"), context = source.assets.at("context");
    require(config_.data.vocabulary.value_or(size) == size, "data.vocabulary is ",
            config_.data.vocabulary.value_or(0), ", but model.from has ", size, "; set it to null");
    options.model_vocabulary = size;
    if (source.assets.contains("tokenizer") && source.config.data.tokenizer == config_.data.tokenizer) {
      options.trained = stored_vocabulary(source.assets, config_.data.tokenizer);
      published_ = source.assets.value("published", ordered_json());
    } else if (source.assets.value("tokenizer", "ids") != "ids" && config_.data.tokenizer.starts_with('/') &&
               source.assets.value("tokenizer_file", "") !=
                   MappedFile::open(config_.data.tokenizer).bytes()) {
      warn("data.tokenizer is not the one that model.from learned with; leave the key out to keep that one");
    }
    const TransformerOptions &ours = config_.model, &theirs = source.config.model;
    if (ours.positions != theirs.positions) return;
    keep_context(context);
    // A new learned bias grows with the square of the context, so it is made no larger than it must be.
    const bool adds_table = ours.has_learned_bias() && !theirs.has_learned_bias();
    trained_context_ = adds_table ? config_.data.context : std::max(context, config_.data.context);
  }

  void set_separator(Vocabulary& vocabulary) const {
    if (config_.data.separator) vocabulary.separator = separator_id(*config_.data.separator, vocabulary);
  }

  void keep_context(int64_t trained) {
    trained_context_ = trained;
    require(config_.data.context <= trained_context_ || config_.model.positions != PositionKind::learned,
            "data.context is ", config_.data.context, ", but this model learned only ", trained_context_,
            " positions; use at most that many, or train with model.positions=rotary");
    require(config_.data.context <= trained_context_ || !config_.model.has_learned_bias(), "data.context is ",
            config_.data.context, ", but this model's attention learned a bias for only ", trained_context_,
            " tokens; use at most that many, or train with model.attention.bias=relative");
  }

  bool has(Split split) const {
    const HeldOut& held_out = split == Split::validation ? config_.data.validation : config_.data.test;
    return split == Split::train || held_out.fraction > 0 || !held_out.paths.empty();
  }

  void add_training() {
    const int64_t context = config_.data.context;
    const Tokens& train = corpus_.tokens.train;
    const int64_t total = corpus_.size();
    const auto& paths = config_.data.paths;
    require(train.size() > context, "data.path: ", paths.front(),
            paths.size() > 1 ? " and the rest give " : " gives ", train.size(), " training tokens",
            total > train.size() ? message(" of ", total, " in all") : "", ", but data.context ", context,
            " needs at least ", context + 1, "; add text or lower data.context");
    if (corpus_.vocabulary.separator) warn_if_absent(*corpus_.vocabulary.separator, train);
    for (const Split split : kSplits) {
      if (has(split)) add_scored(split, key_of(split));
    }
  }

  void add_scored(Split split, const char* key) {
    const Tokens& tokens = corpus_.tokens[split];
    require(tokens.size() >= 2, key, " gives ", tokens.size(),
            " tokens, but a score needs at least 2; give it more text");
    datasets_[split] = std::make_unique<Windows>(tokens, config_.data.context, corpus_.vocabulary.separator);
  }

  Config config_;
  int64_t trained_context_;
  ordered_json published_;  // see kPublishedFiles
  Corpus corpus_;
  BySplit<std::unique_ptr<Windows>> datasets_;
};

std::vector<config::Key> keys(Config& config) {
  using namespace config;
  DataConfig& input = config.data;
  std::vector<Key> all = held_out_keys(input);
  all.insert(all.end(),
             {
                 key("data.context", input.context, Count{1, kMaxContext}),
                 key("data.tokenizer", input.tokenizer, TokenizerName{{{"bytes", "chars"}}}, Effect::data),
                 key("data.field", input.field, Optional<FieldName>{}),
                 key("data.vocabulary", input.vocabulary, Optional<Count>{{1, 1 << 24}}),
                 key("data.separator", input.separator, Optional<Token>{}),
                 key("model.tie_embeddings", config.model.tie_embeddings, Flag{}),
                 key("predict.tokens", config.predict.tokens, Count{0, 1 << 24}, Effect::none),
                 key("predict.temperature", config.predict.temperature, Number{0, 1000}, Effect::none),
                 key("predict.top_k", config.predict.top_k, Count{0, 1 << 24}, Effect::none),
                 key("predict.top_p", config.predict.top_p, Number{.min = 0, .max = 1, .with_min = false},
                     Effect::none),
                 key("predict.stop", config.predict.stop, Flag{}, Effect::none),
                 key("predict.cache", config.predict.cache, Flag{}, Effect::none),
             });
  return all;
}

void check(const Config& config, const Origin& at) {
  constexpr int64_t kMaxBatchTokens = int64_t{1} << 31, kMaxLearnedBias = int64_t{1} << 32;
  const TransformerOptions& model = config.model;
  const DataConfig& data = config.data;
  require(std::ranges::all_of(model.attention, &AttentionOptions::causal),
          at({"model.attention.causal", "model.attention"}),
          "model.attention.causal is false, which would show a language model the token it must predict; "
          "remove it");
  for (const AttentionOptions& attention : model.attention) {
    require(attention.window.size() <= 1, at({"model.attention.window", "model.attention"}),
            "model.attention.window lists ", attention.window.size(),
            " axes, but text has one; give one count of keys");
  }
  require(!model.has_learned_bias() || model.heads * data.context * data.context <= kMaxLearnedBias,
          at({"model.attention.bias", "model.attention"}),
          "model.attention.bias learned has a number for each of ", model.heads,
          " heads and each pair of data.context ", data.context, " tokens, but the limit is ",
          kMaxLearnedBias, " numbers; use relative");
  require(config.train.batch * data.context <= kMaxBatchTokens, at({"train.batch", "data.context"}),
          "train.batch ", config.train.batch, " times data.context ", data.context, " is over ",
          kMaxBatchTokens, " tokens a step; lower one");
}

}  // namespace

TaskKind language_kind() {
  return {.name = "language",
          .causal = true,
          .set_defaults = [](Config&) {},
          .keys = keys,
          .check = check,
          .make = make_task<LanguageTask>};
}

}  // namespace heed
