#pragma once

#include "layers/model.h"
#include "layers/transformer.h"

namespace heed {

// Predicts each token from those before it.
class LanguageModel : public Model {
 public:
  LanguageModel(Parameters& parameters, const TransformerOptions& options, int64_t vocabulary,
                int64_t context);

  // The batch is the inputs and the targets, both int32 [examples, length]. A negative target is not scored.
  // A third tensor like them, if there is one, holds the ids of packed documents.
  Score score(const std::vector<Tensor>& batch, const Pass& pass) const override {
    return score_into({}, batch, pass);
  }
  // The same, with each target's loss written to `losses`: fp32 [examples × length]. `right`, a scalar if it
  // is given, gets the count of the targets that are the likeliest token.
  Score score_into(const Tensor& losses, const std::vector<Tensor>& batch, const Pass& pass,
                   const Tensor& right = {}) const;

  // From int32 [examples, length] to the fp32 [examples, vocabulary] logits of the token that follows.
  // A model that has carried_tokens() can go on from what it has `carried`, to which it adds these tokens.
  Tensor next_logits(const Tensor& tokens, const Tensor& documents = {}, Carried* carried = nullptr) const;
  std::optional<int64_t> carried_tokens() const { return body_.carried_tokens(); }

 private:
  int64_t context_;
  float logit_cap_;  // 0 for none
  const Var* tokens_;
  Transformer body_;
  const Var* head_;  // tokens_ again, if the embeddings are tied
};

}  // namespace heed
