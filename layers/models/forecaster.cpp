#include "layers/models/forecaster.h"

#include "kernels/map.h"
#include "kernels/sum.h"
#include "layers/ops/general.h"

namespace heed {
namespace {

// Each series on its own, as in PatchTST: its patches are the tokens, and one layer reads them all.
class PatchBody : public Forecaster::Body {
 public:
  PatchBody(Parameters& parameters, const TransformerOptions& model, const ForecasterOptions& options,
            const ForecastShape& shape)
      : patch_(options.patch),
        stride_(options.stride),
        tokens_(std::max<int64_t>(0, shape.context + stride_ - patch_) / stride_ + 1),
        embed_(parameters, "embed", patch_, model.width, model.linear_bias, 1, Role::embedding),
        body_(parameters, model, {tokens_}),
        head_(parameters, "head", tokens_ * model.width, shape.horizon, false, 0, Role::output) {}

  Var operator()(const std::vector<Tensor>& batch, const Pass& pass) const override {
    const Tensor history = batch[0].view({-1, batch[0].size(2)});
    const int64_t rows = history.size(0), context = history.size(1),
                  length = (tokens_ - 1) * stride_ + patch_;
    // The last value fills the last patch.
    const Tensor padded = Tensor::empty({rows, length}, embed_.dtype(), history.device());
    copy(padded.slice(1, 0, context), history);
    copy(padded.slice(1, context, length), history.slice(1, context - 1, context));
    const Tensor patches = Tensor::empty({rows, tokens_, patch_}, padded.dtype(), padded.device());
    copy(patches, Tensor::borrow(padded.raw(), patches.shape(), {length, stride_, 1}, padded.dtype(),
                                 padded.device()));
    return reshape(head_(reshape(body_(embed_(patches), pass), {rows, -1})), batch[1].shape());
  }

 private:
  int64_t patch_, stride_, tokens_;
  Linear embed_;
  Transformer body_;
  Linear head_;
};

TransformerOptions decoder_of(TransformerOptions model, int64_t layers) {
  model.layers = layers;
  for (AttentionOptions& attention : model.attention) {
    attention.causal = true;
    attention.causal_axes.clear();
  }
  return model;
}

// Each row is a token, as in Informer's baseline. The decoder gets the last known rows, and then rows that
// hold only their time, which it fills in one pass.
class EncoderDecoderBody : public Forecaster::Body {
 public:
  EncoderDecoderBody(Parameters& parameters, const TransformerOptions& model,
                     const ForecasterOptions& options, const ForecastShape& shape)
      : shape_(shape),
        start_rows_(std::min(options.start_rows, shape.context)),
        marks_future_(shape.calendar == 0 &&
                      (model.positions == PositionKind::rotary || model.positions == PositionKind::none)),
        encoder_embed_(parameters, "encoder.embed", shape.series + shape.calendar, model.width,
                       model.linear_bias, 1, Role::embedding),
        encoder_(parameters, model, {shape.context}, "encoder."),
        decoder_embed_(parameters, "decoder.embed", shape.series + shape.calendar, model.width,
                       model.linear_bias, 1, Role::embedding),
        decoder_(parameters, decoder_of(model, options.decoder_layers), {start_rows_ + shape.horizon},
                 "decoder.", true),
        head_(parameters, "head", model.width, shape.targets, false, 0, Role::output) {}

  Var operator()(const std::vector<Tensor>& batch, const Pass& pass) const override {
    const int64_t context = shape_.context, length = context + shape_.horizon, series = shape_.series;
    const Tensor rows =
        full({batch[0].size(0), length, series + shape_.calendar}, 0, head_.dtype(), batch[0].device());
    copy(rows.slice(1, 0, context).slice(2, 0, series), batch[0].transpose(1, 2));
    if (marks_future_) fill(rows.slice(1, context, length), 1);
    if (shape_.calendar > 0) copy(rows.slice(2, series, rows.size(2)), batch.at(3));
    const Var source = encoder_(encoder_embed_(rows.slice(1, 0, context)), pass);
    const Var decoded = decoder_(decoder_embed_(rows.slice(1, context - start_rows_, length)), pass, source);
    return transpose(head_(slice(decoded, 1, start_rows_, decoded.size(1))), 1, 2);
  }

 private:
  ForecastShape shape_;
  int64_t start_rows_;
  bool marks_future_;  // A token of all zeros would ask lightning nothing, and no gradient would start.
  Linear encoder_embed_;
  Transformer encoder_;
  Linear decoder_embed_;
  Transformer decoder_;
  Linear head_;
};

}  // namespace

Forecaster::Forecaster(Parameters& parameters, const TransformerOptions& model,
                       const ForecasterOptions& options, const ForecastShape& shape,
                       std::function<float(int64_t)> linear_weight)
    : shape_(shape),
      linear_(shape.linear_rows > 0
                  ? &parameters.add("linear_path.weight", {shape.horizon, shape.linear_rows},
                                    {.pattern = std::move(linear_weight)})
                  : nullptr) {
  if (options.kind == ForecasterKind::patch) {
    require(shape.series == shape.targets, "a patch forecaster reads only the series that it forecasts");
    body_ = std::make_unique<PatchBody>(parameters, model, options, shape);
  } else {
    body_ = std::make_unique<EncoderDecoderBody>(parameters, model, options, shape);
  }
}

Var Forecaster::forecast(const std::vector<Tensor>& batch, const Pass& pass) const {
  const Var learned = (*body_)(batch, pass);
  if (linear_ == nullptr) return cast(learned, DType::f32);
  // The weight is used as a constant: it is already the optimum, which gradient steps would only blur.
  const Tensor past =
      batch[0].slice(1, 0, shape_.targets).slice(2, shape_.context - shape_.linear_rows, shape_.context);
  return linear(past, cast(linear_->value, DType::f32), {}) + learned;
}

Score Forecaster::score(const std::vector<Tensor>& batch, const Pass& pass) const {
  const Tensor &future = batch.at(1), &weight = batch.at(2);
  const Var error = forecast(batch, pass) * weight - future;
  const Var squares = error * error;
  const Tensor known = map(MapOp::sign, weight);
  Score result = {sum(squares), sum_to(known, {})};
  if (pass.is_training()) return result;

  const int64_t targets = shape_.targets;
  const Var last = batch[0].slice(1, 0, targets).slice(2, shape_.context - 1, shape_.context);
  const Var naive = last * weight - future;
  std::vector<Var> sums;
  for (const Var& terms : {squares, abs(error), naive * naive, abs(naive), Var(known)})
    sums.emplace_back(reshape(sum_to(terms.value, {1, targets, 1}), {targets}));
  sums.emplace_back(reshape(sum_to(map(MapOp::sign, sum_to(known, {known.size(0), 1, 1})), {}), {1}));
  result.sums = cat(sums, 0).value;
  return result;
}

}  // namespace heed
