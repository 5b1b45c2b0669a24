#include "train/tasks/images.h"

#include <algorithm>

#include "data/files/json.h"

namespace heed {
namespace {

using nlohmann::ordered_json;
using Reads = TaskRequest::Reads;

constexpr int64_t kLongestAxis = 1 << 20;

ExampleFormat stored_format(const ordered_json& assets, bool has_classes) {
  ExampleFormat format;
  for (const ordered_json& side : assets.at("size"))
    format.size.push_back(stored_count(side, "each of size", 1, kLongestAxis));
  format.channels = stored_count(assets.at("channels"), "channels", 1, kLongestAxis);
  assets.at("classes").get_to(format.classes);
  assets.at("mean").get_to(format.mean);
  assets.at("deviation").get_to(format.deviation);
  const auto& [size, channels, classes, mean, deviation] = format;
  const bool has_its_channels =
      format.is_sequence() ? has_classes && std::ssize(mean) == channels && std::ssize(deviation) == channels
                           : channels == 1 || channels == 3;
  require_stored(!size.empty() && size.size() <= 3 && has_its_channels && classes.empty() != has_classes,
                 "its size, channels and classes do not agree");
  require_stored(std::ranges::all_of(deviation, [](double value) { return value > 0; }),
                 "each of deviation must be above 0");
  return format;
}

ImageDatasetOptions dataset_options(const Config& config, const TaskRequest& request, bool has_classes) {
  const DataConfig& data = config.data;
  const ImageOptions& own = config.own.get<ImageOptions>();
  const ExampleFormat format = request.assets != nullptr ? stored_format(*request.assets, has_classes)
                                                         : ExampleFormat{own.size, own.channels.value_or(0)};
  ImageDatasetOptions options = {.paths = {.train = data.paths},
                                 .output = config.run.dir,
                                 .format = format,
                                 .is_trained = request.assets != nullptr,
                                 .has_classes = has_classes};
  for (const Split split : kSplits) options.labels[split] = own.labels[split].value_or("");
  if (request.reads == Reads::other_data) return options;
  options.download = data.download;
  options.paths.validation = data.validation.paths;
  options.paths.test = data.test.paths;
  options.shares = {0, data.validation.fraction, data.test.fraction};
  return options;
}

}  // namespace

config::Keys image_keys(Config& config, const config::Keys& more) {
  using namespace config;
  ImageOptions& own = config.own.get<ImageOptions>();
  const Keys shared = {
      key("data.size", own.size, PerAxis{{1, kLongestAxis}}, kOfModel),
      key("data.channels", own.channels, Optional<Count>{{1, 3}}, kOfModel),
      key("data.crop", own.augmentation.crop, Number{0.1, 1}),
      key("data.shift", own.augmentation.shift, Count{0, kLongestAxis}),
      key("data.flip", own.augmentation.flip, Flag{}),
      key("model.patch", own.patch, PerAxis{{1, kLongestAxis}}),
  };
  Keys all = held_out_keys(config.data);
  for (const Keys& part : {shared, more}) all.insert(all.end(), part.begin(), part.end());
  return all;
}

void check_image_keys(const Config& config, const Origin& at) {
  const ImageOptions& own = config.own.get<ImageOptions>();
  require(own.size.size() <= 3, at({"data.size"}), "data.size lists ", own.size.size(),
          " axes; give [height, width] or [frames, height, width]");
  require(own.channels != 2, at({"data.channels"}),
          "data.channels is 2, but must be 1 for grey or 3 for colour");
}

ImageTask::ImageTask(Config config, const TaskRequest& request, bool has_classes)
    : config_(std::move(config)) {
  if (request.reads == Reads::nothing) {
    images_.format = stored_format(*request.assets, has_classes);
    return;
  }
  images_ = read_image_dataset(dataset_options(config_, request, has_classes));
  if (request.reads == Reads::other_data) std::swap(images_.items.train, images_.items.test);
  require(request.reads != Reads::one_split || !images_.items[request.split].empty(),
          "this run has no such split: ", key_of(request.split),
          " was not set; score other data with data.path=PATH");
  const Augmentation& augmentation = options().augmentation;
  require(
      !format().is_sequence() || (augmentation.crop == 1 && augmentation.shift == 0 && !augmentation.flip),
      "data.crop, data.shift and data.flip are for pictures, but the data are sequences; remove them, or set "
      "data.size to [height, width]");
  for (const Split split : kSplits) {
    if (!images_.items[split].empty())
      examples_[split] = std::make_unique<Examples>(images_.items[split], format(), augmentation);
  }
}

ordered_json ImageTask::describe_data() const {
  const auto& [train, validation, test] = images_.items;
  ordered_json result = {{"examples", train.size() + validation.size() + test.size()},
                         {"train_examples", train.size()},
                         {"validation_examples", validation.size()},
                         {"test_examples", test.size()},
                         {"skipped", images_.skipped},
                         {"size", format().size},
                         {"channels", format().channels},
                         {"classes", format().classes.size()}};
  if (!format().classes.empty()) result["class_names"] = format().classes;
  return result;
}

ordered_json ImageTask::assets() const {
  const auto& [size, channels, classes, mean, deviation] = format();
  return {
      {"size", size}, {"channels", channels}, {"classes", classes}, {"mean", mean}, {"deviation", deviation}};
}

Shape ImageTask::for_each_axis(const char* key, const Shape& given, const Shape& otherwise) const {
  const size_t axes = format().size.size();
  require(given.size() <= 1 || given.size() == axes, key, " is ", given, ", but an example has the size ",
          format().size, "; give one number, or one for each axis");
  if (given.size() == 1) return Shape(axes, given[0]);
  return given.empty() ? otherwise : given;
}

ModelSpec ImageTask::model_spec_for(const Patching& patching, decltype(ModelSpec::build_model) build,
                                    int64_t sums) const {
  for (size_t axis = 0; axis < patching.size.size(); ++axis) {
    require(patching.patch[axis] <= patching.size[axis] || (axis == 0 && patching.first_frame_alone),
            "model.patch ", patching.patch, " is larger than an example, ", patching.size, "; lower it");
  }
  return {.build_model = std::move(build),
          .fields = format().fields(),
          .sums = sums,
          .smaller_example = "Lower data.size or raise model.patch"};
}

std::vector<Item> ImageTask::items_in(const std::string& input) const {
  require(!input.empty(), "INPUT is missing; give a file or a folder after RUN");
  return read_image_dataset(
             {.paths = {.train = {input}}, .format = format(), .is_trained = true, .is_input = true})
      .items.train;
}

std::vector<Item> ImageTask::showcase(int64_t most) const {
  const std::vector<Item>& all =
      images_.items.validation.empty() ? images_.items.train : images_.items.validation;
  std::vector<Item> few(std::min(most, std::ssize(all)));
  for (size_t i = 0; i < few.size(); ++i) few[i] = all[i * all.size() / few.size()];
  return few;
}

}  // namespace heed
