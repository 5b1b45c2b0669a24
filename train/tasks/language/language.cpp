// The task that predicts each next token of a text.
#include <algorithm>
#include <sstream>

#include "core/log.h"
#include "data/files/output_file.h"
#include "data/text/bpe.h"
#include "data/text/corpus.h"
#include "train/config/keys.h"
#include "train/config/types.h"
#include "train/tasks/language/language.h"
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

struct FieldName : config::Text {
  static std::string expected() { return "the name of a field"; }
};

// A number without quotes is an id, and anything else is text.
struct Token {
  static std::string expected() { return R"(a token's id, or its text such as "\n")"; }
  static std::optional<TokenName> read(const config::Value& value) {
    if (value.kind == config::Value::Kind::plain && value.number())
      return config::Count{0, INT32_MAX}.read(value);
    if (!value.is_scalar() || value.text.empty()) return std::nullopt;
    return value.text;
  }
  static config::Value write(const TokenName& token) {
    const auto* text = std::get_if<std::string>(&token);
    return text != nullptr ? config::Word::write(*text) : config::Count::write(std::get<int64_t>(token));
  }
};

struct Weights {
  static std::string expected() {
    return "a list of weights that are 0 or more and not all 0, such as [3, 1], or null";
  }
  static std::optional<std::vector<double>> read(const config::Value& value) {
    if (value.kind == config::Value::Kind::null) return std::vector<double>();
    const auto weights = read_list(config::kNonNegative, value);
    return weights && std::reduce(weights->begin(), weights->end()) > 0 ? weights : std::nullopt;
  }
  static config::Value write(const std::vector<double>& weights) {
    return config::write_list<config::Number>(weights);
  }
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
  const auto& text = config.own.get<TextOptions>();
  CorpusOptions options = {.sources = {.paths = {.train = data.paths},
                                       .output = config.run.dir,
                                       .apart = data.rules >= 2 || !text.mixture.empty()},
                           .tokenizer = text.tokenizer == "chars" ? Kind::chars : Kind::bytes,
                           .shard_vocabulary = text.vocabulary,
                           .field = text.field,
                           .rules = data.rules};
  if (text.separator) {
    const auto* id = std::get_if<int64_t>(&*text.separator);
    if (id == nullptr) options.record_end = std::get<std::string>(*text.separator);
    if (id != nullptr && options.tokenizer == Kind::bytes)
      options.record_end = std::string(1, static_cast<char>(*id));
  }
  if (request.reads == Reads::other_data) return options;
  // Not with the config's other checks: a mixture means nothing to the data that `eval` is given.
  require(request.reads != Reads::training_data || text.mixture.empty() ||
              text.mixture.size() == data.paths.size(),
          "data.mixture has a weight for each entry of data.path, but lists ", text.mixture.size(), " for ",
          data.paths.size(), "; a folder or a glob is one entry");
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
      : config_(std::move(config)), text_(config_.own.get<TextOptions>()), trained_context_(text_.context) {
    CorpusOptions options = corpus_options(config_, request);
    if (request.assets != nullptr) {
      restore(*request.assets, options);
    } else if (request.from != nullptr) {
      inherit(*request.from, options);
    }
    const std::string& tokenizer = text_.tokenizer;
    if (!options.trained && tokenizer.starts_with('/')) {
      require(config_.data.download.empty() || std::filesystem::exists(tokenizer),
              "data.tokenizer: ", tokenizer, " does not exist. To get it:\n  ", config_.data.download);
      options.trained =
          bpe_vocabulary(std::string(MappedFile::open(tokenizer).bytes()), tokenizer,
                         options.model_vocabulary ? options.model_vocabulary : text_.vocabulary);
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
      std::swap(corpus_.sources.train, corpus_.sources.test);
      std::swap(corpus_.labelled.train, corpus_.labelled.test);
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
    return {.build_model =
                [this, context = has_table ? trained_context_ : text_.context](Parameters& parameters) {
                  return std::make_unique<ModelOfSources>(parameters, config_.model, corpus_.vocabulary.size,
                                                          context, marks(), corpus_.is_labelled);
                },
            .fields = Windows::fields_for(text_.context, text_.separator || corpus_.is_labelled),
            .sums = corpus_.is_labelled ? 1 : marks() + 2 * text_.context};
  }

  const Dataset* dataset(Split split) const override { return datasets_[split].get(); }

  void complete(Config& config) const override {
    TrainConfig& train = config.train;
    if (train.total_tokens) train.steps = ceil_div(*train.total_tokens, train.batch * text_.context);
  }

  ordered_json describe_data() const override {
    ordered_json data = {{"files", corpus_.stamps.size()},
                         {"tokenizer", name_of(corpus_.vocabulary.kind)},
                         {"vocabulary", corpus_.vocabulary.size}};
    if (corpus_.is_labelled) {
      for (const Split split : kSplits)
        data[message(name_of(split), "_examples")] = corpus_.labelled[split].size();
      data["train_contexts"] = datasets_.train ? datasets_.train->size() : 0;
      return data;
    }
    data["tokens"] = corpus_.size();
    for (const Split split : kSplits) data[message(name_of(split), "_tokens")] = corpus_.tokens[split].size();
    for (const Split split : kSplits) {
      for (const auto& [name, tokens] : corpus_.sources[split]) {
        if (corpus_.sources[split].size() > 1 && tokens > 0)
          data["sources"][name][message(name_of(split), "_tokens")] = tokens;
      }
    }
    return data;
  }

  std::vector<FileStamp> files() const override {
    std::vector<FileStamp> stamps = corpus_.stamps;
    const DataConfig& data = config_.data;
    if (corpus_.grouping && (!text_.mixture.empty() || data.validation.fraction + data.test.fraction > 0))
      stamps.push_back(*corpus_.grouping);
    if (const auto& bpe = corpus_.vocabulary.bpe)
      stamps.push_back({Split::train, "the tokenizer", std::ssize(bpe->file), checksum(bpe->file)});
    return stamps;
  }

  ordered_json assets() const override {
    ordered_json result = assets_of(corpus_.vocabulary);
    result["context"] = trained_context_;
    if (!published_.is_null()) result["published"] = published_;
    return result;
  }

  ordered_json metrics(const Evaluation& evaluation) const override {
    return text_metrics(evaluation, corpus_,
                        evaluation.data == dataset(Split::validation) ? Split::validation : Split::test,
                        text_.context);
  }

  ResultsCsv results_csv(Split /*split*/) const override { return log_probabilities(corpus_); }

  std::string unit() const override { return "tokens"; }

  void predict(const LoadedModel& loaded, const std::string& input, std::ostream& out) const override {
    continue_text(loaded, config_, input, out);
  }

  void sample(const LoadedModel& loaded, std::ostream& out) const override { predict(loaded, "", out); }

  std::vector<Figure> figures(const LoadedModel& loaded, const Evaluation& /*validation*/) const override {
    Config brief = config_;
    int64_t& tokens = brief.own.get<PredictOptions>().tokens;
    tokens = std::min(tokens, PredictOptions().tokens);
    std::ostringstream text;
    continue_text(loaded, brief, "", text);
    return {{"A sample", text.str()}};
  }

  std::string token_name(const Example& example, int64_t place) const override {
    return corpus_.vocabulary.decode(example[0].data<int32_t>()[place]);
  }

 private:
  void continue_text(const LoadedModel& loaded, const Config& config, const std::string& prompt,
                     std::ostream& out) const {
    const auto& model = loaded.as<LanguageModel>();
    const NextLogits next_logits = reader_of(model, loaded.device, config, corpus_.vocabulary.separator);
    generate(config, corpus_.vocabulary, next_logits, prompt, out);
  }

  void restore(const ordered_json& assets, CorpusOptions& options) {
    options.trained = stored_vocabulary(assets, text_.tokenizer);
    keep_context(stored_context(assets));
  }

  void inherit(const Pretrained& source, CorpusOptions& options) {
    const int64_t size = stored_vocabulary_size(source.assets), context = stored_context(source.assets);
    require(text_.vocabulary.value_or(size) == size, "data.vocabulary is ", text_.vocabulary.value_or(0),
            ", but model.from has ", size, "; set it to null");
    options.model_vocabulary = size;
    if (source.assets.contains("tokenizer") &&
        source.config.own.get<TextOptions>().tokenizer == text_.tokenizer) {
      options.trained = stored_vocabulary(source.assets, text_.tokenizer);
      published_ = source.assets.value("published", ordered_json());
    } else if (source.assets.value("tokenizer", "ids") != "ids" && text_.tokenizer.starts_with('/') &&
               source.assets.value("tokenizer_file", "") != MappedFile::open(text_.tokenizer).bytes()) {
      warn("data.tokenizer is not the one that model.from learned with; leave the key out to keep that one");
    }
    const TransformerOptions &ours = config_.model, &theirs = source.config.model;
    if (ours.positions != theirs.positions) return;
    keep_context(context);
    // A new learned bias grows with the square of the context, so it is made no larger than it must be.
    const bool adds_table = ours.has_learned_bias() && !theirs.has_learned_bias();
    trained_context_ = adds_table ? text_.context : std::max(context, text_.context);
  }

  void set_separator(Vocabulary& vocabulary) const {
    if (!text_.separator) return;
    const int32_t id = separator_id(*text_.separator, vocabulary);
    vocabulary.separator = id;
    const bool is_special = vocabulary.bpe && std::ranges::count(vocabulary.bpe->special, id) > 0;
    if (is_special && std::ranges::count(vocabulary.end_tokens, id) == 0) vocabulary.end_tokens.push_back(id);
  }

  void keep_context(int64_t trained) {
    trained_context_ = trained;
    require(text_.context <= trained_context_ || config_.model.positions != PositionKind::learned,
            "data.context is ", text_.context, ", but this model learned only ", trained_context_,
            " positions; use at most that many, or train with model.positions=rotary");
    require(text_.context <= trained_context_ || !config_.model.has_learned_bias(), "data.context is ",
            text_.context, ", but this model's attention learned a bias for only ", trained_context_,
            " tokens; use at most that many, or train with model.attention.bias=relative");
  }

  bool has(Split split) const {
    return split == Split::train ||
           (split == Split::test ? config_.data.test : config_.data.validation).is_set();
  }

  void add_training() {
    corpus_.is_labelled ? add_examples(Split::train, key_of(Split::train)) : add_training_text();
    for (const Split split : {Split::validation, Split::test}) {
      if (has(split)) add_scored(split, key_of(split));
    }
  }

  // Where a model knows absolute positions, as memory keys do under RoPE, each example must start at the
  // first.
  void add_examples(Split split, const char* key) {
    require(split != Split::train || text_.mixture.empty(),
            "data.mixture does not take prompts or segments; remove it");
    const bool shares = has_relative_positions(config_.model) &&
                        std::ranges::none_of(config_.model.attention, &AttentionOptions::memory);
    datasets_[split] = std::make_unique<PackedExamples>(corpus_.labelled[split], text_.context, shares, key);
  }

  void add_training_text() {
    const int64_t context = text_.context;
    const Tokens& train = corpus_.tokens.train;
    const int64_t total = corpus_.size();
    const auto& paths = config_.data.paths;
    require(train.size() > context, "data.path: ", paths.front(),
            paths.size() > 1 ? " and the rest give " : " gives ", train.size(), " training tokens",
            total > train.size() ? message(" of ", total, " in all") : "", ", but data.context ", context,
            " needs at least ", context + 1, "; add text or lower data.context");
    if (corpus_.vocabulary.separator) warn_if_absent(*corpus_.vocabulary.separator, train);
    datasets_.train = text_.mixture.empty() ? std::make_unique<Windows>(windows_of(train)) : mixture();
  }

  Windows windows_of(const Tokens& tokens) const {
    return {tokens, text_.context, corpus_.vocabulary.separator, text_.order};
  }

  std::unique_ptr<Dataset> mixture() const {
    std::vector<Mixture::Part> parts;
    int64_t begin = 0;
    for (size_t i = 0; i < text_.mixture.size(); ++i) {
      const int64_t tokens = corpus_.sources.train[i].tokens;
      const double weight = text_.mixture[i];
      require(weight == 0 || tokens > text_.context, "data.mixture: ", config_.data.paths[i], " gives ",
              tokens, " training tokens of its own, but data.context ", text_.context, " needs at least ",
              text_.context + 1, "; add text, or give it the weight 0");
      if (weight > 0)
        parts.push_back({windows_of(corpus_.tokens.train.slice(begin, begin + tokens)), weight});
      begin += tokens;
    }
    return std::make_unique<Mixture>(std::move(parts));
  }

  // How many sources the scores of a held-out split may have to tell apart.
  int64_t marks() const {
    const int64_t most = std::max(std::ssize(corpus_.sources.validation), std::ssize(corpus_.sources.test));
    return most > 1 ? most : 0;
  }

  void add_scored(Split split, const char* key) {
    if (corpus_.is_labelled) return add_examples(split, key);
    const Tokens& tokens = corpus_.tokens[split];
    require(tokens.size() >= 2, key, " gives ", tokens.size(),
            " tokens, but a score needs at least 2; give it more text");
    if (corpus_.sources[split].size() > 1) {
      datasets_[split] = std::make_unique<MarkedWindows>(windows_of(tokens), corpus_.sources[split], marks());
    } else {
      datasets_[split] = std::make_unique<Windows>(windows_of(tokens));
    }
  }

  Config config_;
  TextOptions text_;
  int64_t trained_context_;
  ordered_json published_;  // see kPublishedFiles
  Corpus corpus_;
  BySplit<std::unique_ptr<Dataset>> datasets_;
};

config::Keys keys(Config& config) {
  using namespace config;
  auto& text = config.own.get<TextOptions>();
  auto& predict = config.own.get<PredictOptions>();
  using Order = Windows::Order;
  // An epoch promises all of the text.
  const auto usual_order = [&config] {
    return config.train.epochs && config.data.rules >= 2 ? Order::shuffled : Order::random;
  };
  Keys all = held_out_keys(config.data);
  all.insert(
      all.end(),
      {
          key("data.context", text.context, Count{1, kMaxContext}, kInherited),
          key("data.tokenizer", text.tokenizer, TokenizerName{{{"bytes", "chars"}}},
              kDataFiles | kOfModel | kLocked),
          key("data.field", text.field, Optional<FieldName>{}),
          key("data.vocabulary", text.vocabulary, Optional<Count>{{1, 1 << 24}}, kStructural),
          key("data.separator", text.separator, Optional<Token>{}, kInherited),
          derived("data.order", text.order, Choice<Order>{{{"random", "shuffled"}}}, usual_order, kSticky),
          key("data.mixture", text.mixture, Weights{}),
          key("model.tie_embeddings", config.model.tie_embeddings, Flag{}),
          key("model.logit_cap", config.model.logit_cap, Optional<Number>{{1e-3, 1e6}}),
          key("train.total_tokens", config.train.total_tokens, Optional<Count>{{1, int64_t{1} << 53}},
              kResumable),
          key("predict.tokens", predict.tokens, Count{0, 1 << 24}, kIncidental),
          key("predict.temperature", predict.temperature, Number{0, 1000}, kIncidental),
          key("predict.top_k", predict.top_k, Count{0, 1 << 24}, kIncidental),
          key("predict.top_p", predict.top_p, Number{.min = 0, .max = 1, .with_min = false}, kIncidental),
          key("predict.stop", predict.stop, Flag{}, kIncidental),
          key("predict.cache", predict.cache, Flag{}, kIncidental),
      });
  return all;
}

void check(const Config& config, const Origin& at) {
  constexpr int64_t kMaxBatchTokens = int64_t{1} << 31, kMaxLearnedBias = int64_t{1} << 32;
  const TransformerOptions& model = config.model;
  const int64_t context = config.own.get<TextOptions>().context;
  require(std::ranges::all_of(model.attention, &AttentionOptions::causal),
          at({"model.attention.causal", "model.attention"}),
          "model.attention.causal is false, which would show a language model the token it must predict; "
          "remove it");
  for (const AttentionOptions& attention : model.attention) {
    require(attention.window.size() <= 1, at({"model.attention.window", "model.attention"}),
            "model.attention.window lists ", attention.window.size(),
            " axes, but text has one; give one count of keys");
  }
  require(!model.has_learned_bias() || model.heads * context * context <= kMaxLearnedBias,
          at({"model.attention.bias", "model.attention"}),
          "model.attention.bias learned has a number for each of ", model.heads,
          " heads and each pair of data.context ", context, " tokens, but the limit is ", kMaxLearnedBias,
          " numbers; use relative");
  require(config.train.batch * context <= kMaxBatchTokens, at({"train.batch", "data.context"}),
          "train.batch ", config.train.batch, " times data.context ", context, " is over ", kMaxBatchTokens,
          " tokens a step; lower one");
  require(ceil_div(config.train.total_tokens.value_or(0), config.train.batch * context) <= 1'000'000'000,
          at({"train.total_tokens"}),
          "train.total_tokens takes over 1e9 steps; lower it, or raise train.batch");
}

}  // namespace

TaskKind language_kind() {
  return {.name = "language",
          .make = make_task<LanguageTask>,
          .own_keys = keys,
          .check = check,
          .causal = true,
          .recipes = {{"modern", modern_recipe}}};
}

}  // namespace heed
