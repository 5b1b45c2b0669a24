// The task that labels images, clips or sequences.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "data/files/csv.h"
#include "train/tasks/images.h"

namespace heed {
namespace {

using nlohmann::ordered_json;

struct ClassifyOptions {
  Shape stride;
  int64_t stages = 1;
  std::optional<bool> multi_label;
  double label_smoothing = 0;
};

class ClassifyTask : public ImageTask {
 public:
  ClassifyTask(Config settings, const TaskRequest& request) : ImageTask(std::move(settings), request, true) {
    const auto& own = config().own.get<ClassifyOptions>();
    const Shape patch = for_each_axis("model.patch", options().patch, default_patch());
    const Shape stride = for_each_axis("model.stride", own.stride, patch);
    require(std::ranges::equal(stride, patch, std::less_equal()), "model.stride ", stride,
            " is above model.patch ", patch, ", which would leave pixels out; lower it");
    const bool has_several =
        std::ranges::any_of(images().items.train, [](const Item& item) { return item.labels.size() > 1; });
    const bool multi_label = request.assets != nullptr ? request.assets->at("multi_label").get<bool>()
                                                       : own.multi_label.value_or(has_several);
    model_ = {.patching = {format().size, patch, stride, format().channels},
              .classes = std::ssize(format().classes),
              .stages = own.stages,
              .multi_label = multi_label,
              .label_smoothing = own.label_smoothing};
    for (const Split split : kSplits) {
      for (const Item& item : images().items[split]) {
        if (item.labels.size() != 1 && !model_.multi_label) {
          refuse(item.name(), " has ", item.labels.size(),
                 " labels, but the model gives one; correct it, or train with model.multi_label=true");
        }
      }
    }
  }

  ModelSpec model_spec() const override {
    const auto build = [this](Parameters& parameters) {
      return std::make_unique<Classifier>(parameters, config().model, model_);
    };
    return model_spec_for(model_.patching, build, Classifier::sums_for(model_));
  }

  ordered_json assets() const override {
    ordered_json result = ImageTask::assets();
    result["multi_label"] = model_.multi_label;
    return result;
  }

  ordered_json metrics(const Evaluation& evaluation) const override {
    return {{"loss", evaluation.loss},
            {"accuracy", evaluation.sums[0] / static_cast<double>(evaluation.count)},
            {"examples", evaluation.count}};
  }

  void predict(const LoadedModel& loaded, const std::string& input, std::ostream& out) const override {
    label(loaded, items_in(input), out);
  }

  void sample(const LoadedModel& loaded, std::ostream& out) const override {
    label(loaded, showcase(10), out);
  }

  std::vector<Figure> figures(const LoadedModel& /*loaded*/, const Evaluation& validation) const override {
    if (validation.sums.size() <= 1) return {};
    const std::vector<double> counts(validation.sums.begin() + 1, validation.sums.end());
    const Matrix confusion = {model_.classes, model_.classes, counts, "predicted", "true", format().classes};
    return {{"Confusion on the validation split", confusion}};
  }

 private:
  // About 64 tokens to an image or a sequence, and two frames to a token.
  Shape default_patch() const {
    Shape patch = format().size;
    for (int64_t& size : patch)
      size = format().is_sequence() ? ceil_div(size, 64) : std::min<int64_t>(ceil_div(size, 8), 16);
    if (patch.size() == 3) patch[0] = std::min<int64_t>(format().frames(), 2);
    return patch;
  }

  // A line for each item and label. With several labels, those are all above one half, or an empty one. A
  // clip's probabilities are the mean over its stretches.
  void label(const LoadedModel& loaded, const std::vector<Item>& items, std::ostream& out) const {
    const auto& model = loaded.as<Classifier>();
    const std::vector<Item> stretches = stretches_of(items, format());
    const Examples examples(stretches, format());
    const int64_t pass_size = std::min(loaded.pass_size, examples.size());
    std::vector<float> mean(model_.classes);
    float count = 0;
    out << "file,label,probability\n";
    for (int64_t first = 0; first < examples.size(); first += pass_size) {
      const Batch batch = examples.batch(first, pass_size);
      const std::vector<float> all = model.probabilities(batch[0].to(loaded.device)).to_vector<float>();
      for (int64_t row = 0, at = first; row < pass_size && at < examples.size(); ++row, ++at) {
        if (*batch[1].select(0, row).data<float>() != 0) {
          ++count;
          for (int64_t i = 0; i < model_.classes; ++i)
            mean[i] += (all[row * model_.classes + i] - mean[i]) / count;
        }
        const Item& item = stretches[at];
        const bool goes_on = at + 1 < examples.size() && stretches[at + 1].source == item.source &&
                             stretches[at + 1].row == item.row;
        if (goes_on || count == 0) continue;
        write_lines(csv_cell(item.name()), mean, out);
        std::ranges::fill(mean, count = 0);
      }
    }
  }

  void write_lines(const std::string& name, std::span<const float> probabilities, std::ostream& out) const {
    const auto best = std::ranges::max_element(probabilities);
    if (std::isnan(*best)) throw Error("the model's answer for " + name + " is not a number");
    if (model_.multi_label && *best <= 0.5F) out << name << ",,\n";
    for (auto each = probabilities.begin(); each != probabilities.end(); ++each) {
      if (model_.multi_label ? *each > 0.5F : each == best)
        out << fmt::format("{},{},{:.6f}\n", name, csv_cell(format().classes[each - probabilities.begin()]),
                           *each);
    }
  }

  ClassifierOptions model_;
};

config::Keys keys(Config& config) {
  using namespace config;
  auto& own = config.own.get<ClassifyOptions>();
  auto& labels = config.own.get<ImageOptions>().labels;
  return image_keys(config, /*resizes=*/false,
                    {key("data.labels", labels.train, Optional<Path>{}, kDataFiles | kTiedToData),
                     key("data.validation_labels", labels.validation, Optional<Path>{}, kDataFiles),
                     key("data.test_labels", labels.test, Optional<Path>{}, kDataFiles),
                     key("model.stride", own.stride, PerAxis{{1, kMaxContext}}),
                     key("model.stages", own.stages, Count{1, 6}),
                     key("model.class_token", config.model.class_token, Flag{}),
                     key("model.multi_label", own.multi_label, Optional<Flag>{{}, "auto"}),
                     key("train.label_smoothing", own.label_smoothing, kShare)});
}

void check(const Config& config, const Origin& at) {
  check_image_keys(config, at);
  const auto& own = config.own.get<ClassifyOptions>();
  require(own.stages <= config.model.layers, at({"model.stages"}), "model.stages is ", own.stages,
          ", but model.layers is only ", config.model.layers, "; each stage needs a layer");
}

}  // namespace

TaskKind classify_kind() {
  return {.name = "classify", .make = make_task<ClassifyTask>, .own_keys = keys, .check = check};
}

}  // namespace heed
