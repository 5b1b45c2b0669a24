#include "layers/models/language_model.h"

#include <algorithm>
#include <bit>

#include "kernels/map.h"
#include "kernels/matmul.h"
#include "kernels/sum.h"
#include "layers/ops/general.h"

namespace heed {

LanguageModel::LanguageModel(Parameters& parameters, const TransformerOptions& options, int64_t vocabulary,
                             int64_t context)
    : context_(context),
      logit_cap_(static_cast<float>(options.logit_cap.value_or(0))),
      tokens_(&parameters.add("tokens", {vocabulary, options.width}, {.deviation = kEmbeddingDeviation},
                              Role::embedding)),
      body_(parameters, options, {context}),
      head_(options.tie_embeddings
                ? tokens_
                : &parameters.add("head", {vocabulary, options.width},
                                  {.deviation = options.zero_init ? 0 : kEmbeddingDeviation}, Role::output)) {
}

Score LanguageModel::score_into(const Tensor& losses, const std::vector<Tensor>& batch, const Pass& pass,
                                const Tensor& right) const {
  const Tensor& targets = batch.at(1);
  Pass packed = pass;
  if (batch.size() > 2) packed.documents = batch[2];
  const Var hidden = body_(embedding(*tokens_, batch[0]), packed);
  if (right) copy(right, sum_to(right_answers(hidden.value, head_->value, targets), {}));
  return {linear_cross_entropy(hidden, *head_, targets, /*chunk_rows=*/0, logit_cap_, losses),
          sum_to(are_scored(targets), {})};
}

Tensor LanguageModel::next_logits(const Tensor& tokens, const Tensor& documents, Carried* carried) const {
  const Tape pause(Tape::Mode::paused);
  // Every new length costs a GPU's libraries a plan, and tokens that come later change no prediction.
  const int64_t length = tokens.size(1);
  const auto coarse = static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max<int64_t>(length, 1024)) / 4);
  const int64_t step = tokens.device() == Device::cpu || carried != nullptr ? 1 : coarse;
  const auto padded = [&](const Tensor& ids, float padding) {
    Tensor longer = full({ids.size(0), std::clamp(context_, length, round_up(length, step))}, padding,
                         DType::i32, ids.device());
    copy(longer.slice(1, 0, length), ids);
    return longer;
  };
  constexpr float kLastDocument = 0x1p30F;
  constexpr int64_t kTokensInAPiece = 1 << 16;
  const Pass pass = {.documents = documents ? padded(documents, kLastDocument) : Tensor(),
                     .carried = carried,
                     .pieces = ceil_div(length, kTokensInAPiece)};
  const Tensor last = body_(embedding(*tokens_, padded(tokens, 0)), pass).value.select(1, length - 1);
  Tensor logits = Tensor::empty({tokens.size(0), head_->size(0)}, DType::f32, tokens.device());
  launch(Matmul{.out = logits, .a = last, .b = head_->value.transpose(0, 1)});
  return logit_cap_ > 0 ? affine(map(MapOp::tanh, affine(logits, 1 / logit_cap_)), logit_cap_) : logits;
}

}  // namespace heed
