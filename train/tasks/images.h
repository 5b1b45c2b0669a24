// What `classify` and `reconstruct` share: the data, its keys and the patches.
#pragma once

#include "data/images/image_dataset.h"
#include "layers/models/vision.h"
#include "train/config/types.h"
#include "train/tasks/task.h"

namespace heed {

enum class Fit : uint8_t { stretch, crop };

struct ImageOptions {
  Shape size, patch;  // empty: from the data
  std::optional<int64_t> channels;
  Fit fit = Fit::stretch;
  std::optional<PixelRange> range;
  std::optional<double> fps;
  Augmentation augmentation;
  BySplit<std::optional<std::string>> labels;  // only for classify
};

// Followed by the task's own. A trained model that `resizes` may be given another data.size.
config::Keys image_keys(Config& config, bool resizes, const config::Keys& more);
void check_image_keys(const Config& config, const Origin& at);

class ImageTask : public Task {
 public:
  const Dataset* dataset(Split split) const override { return examples_[split].get(); }
  nlohmann::ordered_json describe_data() const override;
  std::vector<FileStamp> files() const override { return images_.stamps; }
  nlohmann::ordered_json assets() const override;

 protected:
  ImageTask(Config config, const TaskRequest& request, bool has_classes);

  const Config& config() const { return config_; }
  const ImageOptions& options() const { return config_.own.get<ImageOptions>(); }
  const ImageDataset& images() const { return images_; }
  const ExampleFormat& format() const { return images_.format; }
  void set_size(const Shape& size) { images_.format.size = size; }  // before any example is read

  // A setting with one value for each axis of the data, or `otherwise` if it has none.
  Shape for_each_axis(const char* key, const Shape& given, const Shape& otherwise) const;
  ModelSpec model_spec_for(const Patching& patching, decltype(ModelSpec::build_model) build,
                           int64_t sums) const;

  std::vector<Item> items_in(const std::string& input) const;  // of `predict`
  std::vector<Item> showcase(int64_t most) const;  // spread over the validation split, if there is one

 private:
  Config config_;
  ImageDataset images_;
  BySplit<std::vector<Item>> stretches_;  // of the held-out clips
  BySplit<std::unique_ptr<Examples>> examples_;
};

}  // namespace heed
