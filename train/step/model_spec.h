// What the training step and a task tell each other.
#pragma once

#include <functional>
#include <memory>

#include "data/dataset.h"
#include "layers/model.h"
#include "layers/parameters.h"

namespace heed {

struct ModelSpec {
  std::function<std::unique_ptr<Model>(Parameters&)> build_model;
  std::vector<Field> fields;                           // of an example
  int64_t sums = 0;                                    // the length of Score::sums
  std::string smaller_example = "Lower data.context";  // advice for when one does not fit the memory
};

struct Evaluation {
  double loss = 0;  // the mean
  int64_t count = 0;
  std::vector<double> sums;       // Score::sums, over the whole split
  const Dataset* data = nullptr;  // what was scored
};

// The model that build_model made, with trained weights, lent to its task for predictions and figures.
struct LoadedModel {
  const Model& model;
  Device device;
  int64_t pass_size;  // how many examples fit the memory at once

  template <class Own>
  const Own& as() const {
    return dynamic_cast<const Own&>(model);
  }
};

}  // namespace heed
