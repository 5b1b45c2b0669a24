// The task of multi-query associative recall (Arora et al., 2023). An example is some pairs of a key and a
// value, and then the same pairs in a new order. Only the values of the second half are scored.
#include <algorithm>

#include "kernels/map.h"
#include "kernels/sum.h"
#include "layers/ops/general.h"
#include "layers/transformer.h"
#include "train/tasks/task.h"

namespace heed {
namespace {

struct RecallOptions {
  std::vector<int64_t> pairs = {4, 8, 16, 32, 64};
  int64_t vocabulary = 1024;  // Its first half are keys, and the rest values.
  int64_t examples = 256;     // held out, for each count of pairs

  int64_t length() const { return 4 * std::ranges::max(pairs); }
};

// Its fields are the tokens, padded at the end; the answer to each key, or −1; and a 1 for its count of
// pairs.
class Pairs : public Dataset {
 public:
  Pairs(RecallOptions options, const char* split) : options_(std::move(options)), site_(random_site(split)) {}

  std::vector<Field> fields() const override {
    return {{{options_.length()}, DType::i32},
            {{options_.length() / 2}, DType::i32},
            {{std::ssize(options_.pairs)}, DType::f32}};
  }
  int64_t size() const override { return options_.examples * std::ssize(options_.pairs); }
  void read(int64_t index, const Example& out) const override {
    make(index / options_.examples, philox(0, 0, site_, index), out);
  }
  // Steps take the counts in turn, so that those with few answers weigh as much as the others.
  void draw(const Draw& which, const Example& out) const override {
    make(which.step % std::ssize(options_.pairs), philox(which.seed, which.step, site_, which.index), out);
  }
  void pad(const Example& out) const override {
    Dataset::pad(out);
    std::fill_n(out[1].data<int32_t>(), out[1].count(), -1);
  }

 private:
  void make(int64_t group, const RandomBits& bits, const Example& out) const {
    pad(out);
    out[2].data<float>()[group] = 1;
    const int64_t count = options_.pairs[group], half = options_.vocabulary / 2;
    const uint64_t seed = bits.double_word(0);
    auto *tokens = out[0].data<int32_t>(), *answers = out[1].data<int32_t>();
    for (int64_t i = 0; i < count; ++i) {
      tokens[2 * i] = static_cast<int32_t>(shuffled(i, half, seed, 0));
      tokens[2 * i + 1] = static_cast<int32_t>(half + shuffled(i, half, seed, 1));
      const int64_t again = count + shuffled(i, count, seed, 2);
      tokens[2 * again] = tokens[2 * i];
      tokens[2 * again + 1] = answers[again] = tokens[2 * i + 1];
    }
  }

  RecallOptions options_;
  uint32_t site_;
};

class RecallModel : public Model {
 public:
  RecallModel(Parameters& parameters, const TransformerOptions& model, const RecallOptions& options)
      : tokens_(&parameters.add("tokens", {options.vocabulary, model.width},
                                {.deviation = kEmbeddingDeviation}, Role::embedding)),
        body_(parameters, model, {options.length()}) {}

  // The sums are the right answers for each count of pairs.
  Score score(const std::vector<Tensor>& batch, const Pass& pass) const override {
    const Tensor &answers = batch.at(1), &groups = batch.at(2);
    const Var hidden = reshape(body_(embedding(*tokens_, batch[0]), pass), {answers.count(), 2, -1});
    const Var at_keys = reshape(slice(hidden, 1, 0, 1), {answers.count(), -1});
    Score score = {linear_cross_entropy(at_keys, *tokens_, answers.view({-1})),
                   sum_to(are_scored(answers), {})};
    if (pass.is_training()) return score;
    const Tensor right = sum_to(right_answers(at_keys.value, tokens_->value, answers), {answers.size(0), 1});
    score.sums = sum_to(map(MapOp::multiply, groups, right), {groups.size(1)});
    return score;
  }

 private:
  const Var* tokens_;
  Transformer body_;
};

class RecallTask : public Task {
 public:
  RecallTask(const Config& config, const TaskRequest& /*request*/)
      : model_(config.model),
        options_(config.own.get<RecallOptions>()),
        splits_{{options_, "train"}, {options_, "validation"}, {options_, "test"}} {}

  ModelSpec model_spec() const override {
    const auto build = [this](Parameters& parameters) {
      return std::make_unique<RecallModel>(parameters, model_, options_);
    };
    return {build, splits_.train.fields(), std::ssize(options_.pairs), "Lower data.pairs"};
  }

  const Dataset* dataset(Split split) const override { return &splits_[split]; }
  std::string unit() const override { return "answers"; }

  // `accuracy` is the mean over the counts of pairs.
  nlohmann::ordered_json metrics(const Evaluation& evaluation) const override {
    nlohmann::ordered_json result = {{"loss", evaluation.loss}, {"accuracy", 0}};
    double total = 0;
    for (size_t i = 0; i < options_.pairs.size(); ++i) {
      const double share = evaluation.sums[i] / static_cast<double>(options_.examples * options_.pairs[i]);
      result[message("accuracy_", options_.pairs[i])] = share;
      total += share;
    }
    result["accuracy"] = total / static_cast<double>(options_.pairs.size());
    return result;
  }

 private:
  TransformerOptions model_;
  RecallOptions options_;
  BySplit<Pairs> splits_;
};

struct Counts : config::PerAxis {
  std::string expected() const { return count.expected() + ", or a list of them"; }
  std::optional<std::vector<int64_t>> read(const config::Value& value) const {
    auto counts = PerAxis::read(value);
    return counts && !counts->empty() ? counts : std::nullopt;
  }
};

config::Keys keys(Config& config) {
  using namespace config;
  auto& own = config.own.get<RecallOptions>();
  return {key("data.pairs", own.pairs, Counts{{{1, kMaxContext / 4}}}),
          key("data.vocabulary", own.vocabulary, Count{2, 1 << 22}, kOfModel),
          key("data.examples", own.examples, Count{1, 1 << 20})};
}

void check(const Config& config, const Origin& at) {
  const auto& own = config.own.get<RecallOptions>();
  for (const int64_t count : own.pairs) {
    require(2 * count <= own.vocabulary, at({"data.pairs", "data.vocabulary"}), "data.pairs has ", count,
            ", and the keys of an example all differ, so data.vocabulary must be at least ", 2 * count);
    require(std::ranges::count(own.pairs, count) == 1, at({"data.pairs"}), "data.pairs has ", count,
            " twice");
  }
  for (const AttentionOptions& layer : config.model.attention) {
    require(layer.causal, at({"model.attention"}),
            "model.attention.causal is false, which would show each key its answer");
  }
}

}  // namespace

TaskKind recall_kind() {
  return {.name = "recall",
          .make = make_task<RecallTask>,
          .own_keys = keys,
          .check = check,
          .causal = true,
          .reads_files = false};
}

}  // namespace heed
