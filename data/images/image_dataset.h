// A data set of images, clips or sequences: found, labelled and split, but not held in memory.
#pragma once

#include <optional>

#include "data/images/labels.h"
#include "data/images/source.h"
#include "data/split.h"

namespace heed {

// What every example is brought to. A checkpoint keeps it.
struct ExampleFormat {
  Shape size;            // [length], [height, width] or [frames, height, width]
  int64_t channels = 0;  // or a sequence's features
  std::vector<std::string> classes;
  std::vector<double> mean, deviation;  // of each feature of a sequence

  bool is_sequence() const { return size.size() == 1; }
  int64_t frames() const { return size.size() == 3 ? size[0] : 1; }
};

struct Item {
  std::shared_ptr<const Source> source;
  int64_t row = 0;  // of an array
  Labels labels;

  std::string name() const { return source->array ? message(source->name, '#', row) : source->name; }
};

struct ImageDatasetOptions {
  BySplit<std::vector<std::string>> paths;  // a held-out split may have none
  BySplit<std::string> labels;              // files; each is optional
  BySplit<double> shares = {};              // of each class of paths.train
  std::string download, output;             // as in Search
  ExampleFormat format;                     // the data fills in what is empty or 0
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

}  // namespace heed
