// What `classify` and `reconstruct` share: the data, its keys and the patches.
#pragma once

#include "data/images/image_dataset.h"
#include "layers/vision/patching.h"
#include "train/config/task_kind.h"
#include "train/tasks/task.h"

namespace heed {

// Config::task_options of both tasks.
struct ImageOptions {
  Shape size, patch;  // empty: from the data
  std::optional<int64_t> channels;
  Augmentation augmentation;

  // Only for classify.
  BySplit<std::optional<std::string>> labels;
  Shape stride;
  int64_t stages = 1;
  std::optional<bool> multi_label;
  double label_smoothing = 0;

  // Only for reconstruct.
  int64_t bits = 16;
  double commitment = 0.01, entropy = 0.001;
};

inline ImageOptions& image_options(Config& config) {
  return std::any_cast<ImageOptions&>(config.task_options);
}
inline const ImageOptions& image_options(const Config& config) {
  return std::any_cast<const ImageOptions&>(config.task_options);
}

std::vector<config::Key> image_keys(Config& config);
void check_image_keys(const Config& config, const Origin& at);

class ImageTask : public Task {
 public:
  const Dataset* dataset(Split split) const override { return examples_[split].get(); }
  nlohmann::ordered_json describe_data() const override;
  nlohmann::ordered_json fingerprint() const override;
  nlohmann::ordered_json assets() const override;

 protected:
  ImageTask(Config config, const TaskRequest& request, bool has_classes);

  const Config& config() const { return config_; }
  const ImageOptions& options() const { return image_options(config_); }
  const ImageDataset& images() const { return images_; }
  const ExampleFormat& format() const { return images_.format; }
  void set_size(const Shape& size) { images_.format.size = size; }  // before any example is read

  // A setting with one value for each axis of the data, or `otherwise` if it has none.
  Shape for_each_axis(const char* key, const Shape& given, const Shape& otherwise) const;
  ModelSpec model_spec_for(const Patching& patching) const;  // still without its model and sums

  std::vector<Item> items_in(const std::string& input) const;  // of `predict`
  std::vector<Item> showcase(int64_t most) const;  // spread over the validation split, if there is one

 private:
  Config config_;
  bool has_classes_;
  ImageDataset images_;
  BySplit<std::unique_ptr<Examples>> examples_;
};

}  // namespace heed
