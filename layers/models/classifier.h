#pragma once

#include "layers/model.h"
#include "layers/models/patching.h"
#include "layers/transformer.h"

namespace heed {

struct ClassifierOptions {
  Patching patching;
  int64_t classes = 2;
  int64_t stages = 1;  // Each after the first merges 2 × 2 tokens, and has twice the width and the heads.
  bool multi_label = false;
  double label_smoothing = 0;
};

// Labels images, clips or sequences. It pools by the class token if the body has one, or else by the mean.
class Classifier : public Model {
 public:
  Classifier(Parameters& parameters, const TransformerOptions& model, const ClassifierOptions& options);

  // The batch has the fields of `Examples` in data/images. The sums are the examples that are right and, for
  // few enough classes, a confusion matrix of [true, predicted].
  Score score(const std::vector<Tensor>& batch, const Pass& pass) const override;
  static int64_t sums_for(const ClassifierOptions& options);

  // fp32 [examples, classes].
  Tensor probabilities(const Tensor& examples) const;

 private:
  struct Stage {
    Shape grid;
    Linear input;  // from patches, or from the merged tokens of the stage before
    Transformer body;
  };

  Var logits(const Tensor& examples, const Pass& pass) const;
  Tensor sums(const Tensor& scores, const Tensor& wanted, const Tensor& is_real) const;

  ClassifierOptions options_;
  std::vector<Stage> stages_;
  const Var *head_, *head_bias_;
};

}  // namespace heed
