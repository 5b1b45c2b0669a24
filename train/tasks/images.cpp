#include "train/tasks/images.h"

#include <algorithm>

#include "data/files/json.h"

namespace heed {
namespace {

using nlohmann::ordered_json;
using Reads = TaskRequest::Reads;

constexpr int64_t kLongestAxis = 1 << 20;

struct BlackAndWhite {
  static std::string expected() { return "the numbers of black and of white, such as [-1, 1] or [0, 4095]"; }
  static std::optional<PixelRange> read(const config::Value& value) {
    const auto ends = read_list(config::Number{-1e30, 1e30}, value);
    if (!ends || ends->size() != 2 || ends->back() - ends->front() <= 1e-30) return std::nullopt;
    return PixelRange{ends->front(), ends->back()};
  }
  static config::Value write(const PixelRange& range) {
    return config::TwoShares::write({range.black, range.white});
  }
};

ExampleFormat stored_format(const ordered_json& assets, bool has_classes) {
  ExampleFormat format;
  for (const ordered_json& side : assets.at("size"))
    format.size.push_back(stored_count(side, "each of size", 1, kLongestAxis));
  format.channels = stored_count(assets.at("channels"), "channels", 1, kLongestAxis);
  assets.at("classes").get_to(format.classes);
  assets.at("mean").get_to(format.mean);
  assets.at("deviation").get_to(format.deviation);
  if (assets.contains("range")) {
    format.range = PixelRange{assets["range"].at(0).get<double>(), assets["range"].at(1).get<double>()};
    require_stored(format.range->black < format.range->white, "its range must rise");
  }
  const auto& [size, channels, classes, mean, deviation, range, reading] = format;
  const bool has_its_channels =
      format.is_sequence() ? has_classes && std::ssize(mean) == channels && std::ssize(deviation) == channels
                           : channels == 1 || channels == 3;
  require_stored(!size.empty() && size.size() <= 3 && has_its_channels && classes.empty() != has_classes,
                 "its size, channels and classes do not agree");
  require_stored(std::ranges::all_of(deviation, [](double value) { return value > 0; }),
                 "each of deviation must be above 0");
  return format;
}

// A trained tokenizer at another data.size, whose last axes it gives.
void resize(ExampleFormat& format, Shape size, const TransformerOptions& model) {
  if (size.size() == 1) size.push_back(size[0]);
  require(size.size() <= format.size.size(), "data.size cannot be ", size, ": the model is one of images");
  size.insert(size.begin(), format.size.begin(), format.size.end() - std::ssize(size));
  const bool has_table = std::ranges::any_of(model.attention, [](const AttentionOptions& layer) {
    return layer.bias == BiasKind::learned ||
           (layer.bias == BiasKind::relative && layer.kind != "neighborhood");
  });
  require(size == format.size || (model.positions != PositionKind::learned && !has_table),
          "data.size cannot be ", size, ": the model has learned ",
          has_table ? "an attention bias" : "positions", " for ", format.size,
          ". Remove the override, or train with model.positions=rotary and no such bias");
  format.size = size;
}

ExampleFormat format_for(const Config& config, const TaskRequest& request, bool has_classes) {
  const ImageOptions& own = config.own.get<ImageOptions>();
  ExampleFormat format = {own.size, own.channels.value_or(0)};
  if (request.assets != nullptr) {
    format = stored_format(*request.assets, has_classes);
    if (!has_classes && !own.size.empty()) resize(format, own.size, config.model);
  }
  format.reading = {config.data.rules, own.fit == Fit::crop, own.fps, own.range};
  return format;
}

ImageDatasetOptions dataset_options(const Config& config, const TaskRequest& request, bool has_classes) {
  const DataConfig& data = config.data;
  const ImageOptions& own = config.own.get<ImageOptions>();
  ImageDatasetOptions options = {.paths = {.train = data.paths},
                                 .output = config.run.dir,
                                 .format = format_for(config, request, has_classes),
                                 .crop = own.augmentation.crop,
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

config::Keys image_keys(Config& config, bool resizes, const config::Keys& more) {
  using namespace config;
  ImageOptions& own = config.own.get<ImageOptions>();
  const Keys shared = {
      key("data.size", own.size, PerAxis{{1, kLongestAxis}}, resizes ? kInherited : kOfModel),
      key("data.channels", own.channels, Optional<Count>{{1, 3}}, kOfModel),
      key("data.fit", own.fit, Choice<Fit>{{{"stretch", "crop"}}}, kInherited),
      key("data.range", own.range, Optional<BlackAndWhite>{}),
      key("data.fps", own.fps, Optional<Number>{{0.001, 1000}}),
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
    images_.format = format_for(config_, request, has_classes);
    return;
  }
  images_ = read_image_dataset(dataset_options(config_, request, has_classes));
  if (request.reads == Reads::other_data) std::swap(images_.items.train, images_.items.test);
  require(request.reads != Reads::one_split || !images_.items[request.split].empty(),
          "this run has no such split: ", key_of(request.split),
          " was not set; score other data with data.path=PATH");
  const Augmentation& augmentation = options().augmentation;
  require(!format().is_sequence() ||
              (augmentation.crop == 1 && augmentation.shift == 0 && !augmentation.flip && !options().range),
          "data.crop, data.shift, data.flip and data.range are for images, but the data are sequences; "
          "remove them, or set data.size to [height, width]");
  for (const Split split : kSplits) {
    const std::vector<Item>& items = images_.items[split];
    const bool is_stretched = split != Split::train && format().size.size() == 3;
    if (is_stretched) stretches_[split] = stretches_of(items, format());
    if (!items.empty())
      examples_[split] =
          std::make_unique<Examples>(is_stretched ? stretches_[split] : items, format(), augmentation);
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
  if (const auto& range = format().range) result["range"] = {range->black, range->white};
  if (!format().classes.empty()) result["class_names"] = format().classes;
  return result;
}

ordered_json ImageTask::assets() const {
  const auto& [size, channels, classes, mean, deviation, range, reading] = format();
  ordered_json result = {
      {"size", size}, {"channels", channels}, {"classes", classes}, {"mean", mean}, {"deviation", deviation}};
  if (range) result["range"] = {range->black, range->white};
  return result;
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
    require(patching.patch[axis] <= patching.size[axis] || format().classes.empty(), "model.patch ",
            patching.patch, " is larger than an example, ", patching.size, "; lower it");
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
