// `train` with one more task: to find the median of a list of numbers. Its model has a layer of its own.
#include <algorithm>

#include "core/random.h"
#include "layers/ops/general.h"
#include "layers/transformer.h"
#include "train/commands/commands.h"
#include "train/tasks/task.h"

namespace {

using namespace heed;

struct MedianOptions {
  int64_t numbers = 9;
};

// An example is a list, its median, and a weight of 1. The padding of a short batch is all zeros.
class Lists : public Dataset {
 public:
  explicit Lists(int64_t numbers) : numbers_(numbers) {}

  std::vector<Field> fields() const override {
    return {{{numbers_, 1}, DType::f32}, {{1}, DType::f32}, {{1}, DType::f32}};
  }
  int64_t size() const override { return 256; }
  void read(int64_t index, const Example& out) const override { make({0, 0, index}, "held out", out); }
  void draw(const Draw& which, const Example& out) const override { make(which, "training", out); }

 private:
  void make(const Draw& which, const char* site, const Example& out) const {
    std::vector<float> list(numbers_);
    for (int64_t i = 0; i < numbers_; ++i)
      list[i] =
          2 * philox(which.seed, which.step, random_site(site), which.index * numbers_ + i).uniform(0) - 1;
    std::ranges::copy(list, out[0].data<float>());
    std::ranges::sort(list);
    *out[1].data<float>() = (list[(numbers_ - 1) / 2] + list[numbers_ / 2]) / 2;
    *out[2].data<float>() = 1;
  }

  int64_t numbers_;
};

// A new layer: tanh(x) · gain, which keeps the answer within the numbers' range.
class Squash {
 public:
  Squash(Parameters& parameters, const std::string& name)
      : gain_(&parameters.add(name + ".gain", {1}, {.mean = 1})) {}
  Var operator()(const Var& x) const { return tanh(x) * *gain_; }

 private:
  const Var* gain_;
};

class MedianModel : public Model {
 public:
  MedianModel(Parameters& parameters, const TransformerOptions& options, int64_t numbers)
      : embed_(parameters, "embed", 1, options.width, true, 1, Role::embedding),
        body_(parameters, options, {numbers}),
        head_(parameters, "head", options.width, 1, true, 1, Role::output),
        squash_(parameters, "squash") {}

  Score score(const std::vector<Tensor>& batch, const Pass& pass) const override {
    const Var pooled = mean(body_(embed_(cast(Var(batch[0]), embed_.dtype())), pass), 1);
    const Var error = (cast(reshape(squash_(head_(pooled)), {-1, 1}), DType::f32) - batch[1]) * batch[2];
    return {.loss = sum(error * error),
            .count = sum(batch[2]).value,
            .sums = reshape(sum(abs(error)), {1}).value};
  }

 private:
  Linear embed_;
  Transformer body_;
  Linear head_;
  Squash squash_;
};

class MedianTask : public Task {
 public:
  MedianTask(const Config& config, const TaskRequest& /*request*/)
      : options_(config.model), numbers_(config.own.get<MedianOptions>().numbers), lists_(numbers_) {}

  ModelSpec model_spec() const override {
    const auto build = [this](Parameters& parameters) {
      return std::make_unique<MedianModel>(parameters, options_, numbers_);
    };
    return {
        .build_model = build, .fields = lists_.fields(), .sums = 1, .smaller_example = "Lower data.numbers"};
  }

  const Dataset* dataset(Split split) const override { return split == Split::test ? nullptr : &lists_; }

  nlohmann::ordered_json metrics(const Evaluation& evaluation) const override {
    return {{"loss", evaluation.loss}, {"mae", evaluation.sums[0] / static_cast<double>(evaluation.count)}};
  }

 private:
  TransformerOptions options_;
  int64_t numbers_;
  Lists lists_;
};

config::Keys median_keys(Config& config) {
  return {config::key("data.numbers", config.own.get<MedianOptions>().numbers, config::Count{1, 4096})};
}

}  // namespace

int main(int argc, char** argv) {
  register_task(
      {.name = "median", .make = make_task<MedianTask>, .own_keys = median_keys, .reads_files = false});
  return run_program(argc, argv);
}
