// A data set of images, clips or sequences: found, labelled and split, but not held in memory.
#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "core/log.h"
#include "data/dataset.h"
#include "data/images/source.h"

namespace heed {

// Numbers each class as it is first met.
class ClassNames {
 public:
  // A checkpoint can keep only names that are valid UTF-8.
  int32_t id_of(const std::string& name) {
    return ids_.try_emplace(printable(name), ids_.size()).first->second;
  }
  const std::map<std::string, int32_t>& ids() const { return ids_; }

 private:
  std::map<std::string, int32_t> ids_;
};

using Labels = std::vector<int32_t>;  // the classes of one example

// From a labels file: IDX, .npy or text. docs/images.md describes them.
std::vector<Labels> labels_of_rows(const std::string& path, int64_t rows, ClassNames& classes);
std::vector<Labels> labels_of_files(const std::string& path, const std::vector<std::string>& names,
                                    ClassNames& classes);

// Names that differ only in case, in how Unicode spells them or in a closing mark are probably one class.
void warn_of_alike(const std::vector<std::string>& names);

// And names such as `cat dog` and `cat|dog` are probably several.
void warn_of_joined(const std::vector<std::string>& names);

// The file beside an array whose name says that it holds its labels. Empty if there is none.
std::string labels_beside(const std::string& array);

// What every example is brought to. A checkpoint keeps it.
struct ExampleFormat {
  Shape size;            // [length], [height, width] or [frames, height, width]
  int64_t channels = 0;  // or a sequence's features
  std::vector<std::string> classes;
  std::vector<double> mean, deviation;  // of each feature of a sequence
  std::optional<PixelRange> range;      // of the training arrays, unless they hold bytes
  ReadOptions reading;                  // which the config keeps

  bool is_sequence() const { return size.size() == 1; }
  int64_t frames() const { return size.size() == 3 ? size[0] : 1; }
  std::optional<PixelRange> byte_range() const;  // data.range, if it is meant for samples of 8 bits too
  FrameRequest request() const;                  // for the first stretch of a clip
  std::vector<Field> fields() const;             // as Examples describes them
};

struct Item {
  std::shared_ptr<const Source> source;
  int64_t row = 0;  // of an array
  Labels labels;
  int64_t first = 0, end = INT64_MAX;  // the frames that it has of its clip

  std::string name() const { return source->array ? message(source->name, '#', row) : source->name; }
};

struct ImageDatasetOptions {
  BySplit<std::vector<std::string>> paths;  // a held-out split may have none
  BySplit<std::string> labels;              // files; each is optional
  BySplit<double> shares = {};              // of each class of paths.train
  std::string download, output;             // as in Search
  ExampleFormat format;                     // the data fills in what is empty or 0
  double crop = 1;                          // as in Augmentation
  bool is_trained = false;                  // the format is a model's, so nothing is left to fill in
  bool has_classes = false;
  bool is_input = false;  // of `predict`: it has no labels, and a folder may itself be a clip
};

struct ImageDataset {
  ExampleFormat format;
  BySplit<std::vector<Item>> items;
  std::vector<FileStamp> stamps;
  int64_t skipped = 0;  // damaged files
};

ImageDataset read_image_dataset(const ImageDatasetOptions& options);

// Sets the pixel range of each array. With `is_training`, the range of those that are wider than 8 bits is
// stored in the format. Otherwise they are read by the range that the format has.
void settle_range(std::vector<Source>& sources, ExampleFormat& format, bool is_training);
// Warns if the range of images of 16 bits clips them or leaves them dark.
void check_wide_images(const std::string& key, int highest_sample, const ReadOptions& reading);

// Takes the shares out of each class or, if the clips are too few for that, from the end of each.
void hold_out(BySplit<std::vector<Item>>& items, const BySplit<double>& shares, const ExampleFormat& format);

// Cuts each long clip into stretches that cover all its frames; under data.rules 1 only the first is scored.
// The last stretch may be short. For a classifier it overlaps the one before instead.
std::vector<Item> stretches_of(const std::vector<Item>& items, const ExampleFormat& format);

// What training does to an image, and to all frames of a clip alike.
struct Augmentation {
  double crop = 1;    // the least share of each side that is kept
  int64_t shift = 0;  // the most pixels by which it moves along each axis
  bool flip = false;
};

// A data set's items as examples of three fields:
//   uint8 [size..., channels], or a standardised sequence in fp32; a short clip repeats its last frame
//   fp32 [frames]: 1 for each frame that is real
//   fp32 [classes], if there are any: 1 for each of the item's
// draw() goes through the items in a new order in each epoch. A file that turns out to be damaged is named
// once; in training another takes its place, and elsewhere it has no real frame.
class Examples : public Dataset {
 public:
  Examples(const std::vector<Item>& items, const ExampleFormat& format, const Augmentation& augmentation = {})
      : items_(items), format_(format), augmentation_(augmentation) {}

  std::vector<Field> fields() const override { return format_.fields(); }
  int64_t size() const override { return std::ssize(items_); }
  void read(int64_t index, const Example& out) const override;
  void draw(const Draw& which, const Example& out) const override;

  // The first `count` items from `first` on, on the CPU, padded where there are fewer.
  Batch batch(int64_t first, int64_t count) const;

 private:
  bool try_fill(int64_t index, FrameRequest request, const Example& out) const;

  const std::vector<Item>& items_;
  const ExampleFormat& format_;
  Augmentation augmentation_;
  mutable std::mutex mutex_;
  mutable std::set<int64_t> damaged_;
};

}  // namespace heed
