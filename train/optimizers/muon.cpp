// `optimizer.name: muon`: Muon for the hidden layers' matrices, and AdamW for the other parameters.
#include "kernels/muon.h"

#include <algorithm>
#include <cmath>

#include "train/optimizers/adamw.h"

namespace heed {
namespace {

struct MuonOptions {
  double momentum = 0.95;
};

// The slice's matrices, by shape. A parameter with more than two axes is a matrix of its first by the rest.
std::vector<MatrixBatch> batches_in(const FlatSlice& slice) {
  constexpr int64_t kMostElements = 1 << 25;  // enough to fill a GPU, and a bound on the scratch
  std::vector<MatrixBatch> batches;
  for (const Parameter* parameter : slice.parameters) {
    if (parameter->role != Role::matrix || count_of(parameter->shape) == 0) continue;
    const Shape& stacked = parameter->stacked_rows;
    const int64_t columns = count_of(parameter->shape) / parameter->shape.at(0);
    int64_t offset = parameter->offset - slice.offset;
    for (const int64_t rows : stacked.empty() ? Shape{parameter->shape[0]} : stacked) {
      const auto open = std::ranges::find_if(batches, [&](const MatrixBatch& batch) {
        return batch.rows == rows && batch.columns == columns && batch.count < MatrixBatch::kMost &&
               batch.count * batch.elements() < kMostElements;
      });
      MatrixBatch& batch = open != batches.end() ? *open : batches.emplace_back(MatrixBatch{rows, columns});
      batch.offsets[batch.count++] = offset;
      offset += batch.elements();
    }
  }
  return batches;
}

// A matrix keeps its momentum as AdamW's first moment.
class Muon : public AdamWOptimizer {
 public:
  explicit Muon(const Config& config)
      : AdamWOptimizer(config),
        momentum_(static_cast<float>(config.own.get<MuonOptions>().momentum)),
        weight_decay_(static_cast<float>(config.optimizer.weight_decay)) {}

  bool may_split(const Parameter& parameter) const override { return parameter.role != Role::matrix; }

  void update(const FlatSlice& slice, const StepGuard& guard) const override {
    const float rate = slice.rate_of(Role::matrix);
    for (const MatrixBatch& batch : batches_in(slice)) {
      const Tensor directions = Tensor::empty(batch.shape(), slice.working.dtype(), slice.working.device());
      launch(MuonMomentum{directions, slice.state[0], slice.gradients, batch, guard, momentum_});
      // So that each output of a tall matrix moves as far as one of a square matrix.
      const float tallness =
          std::max(1.0F, static_cast<float>(batch.rows) / static_cast<float>(batch.columns));
      launch(MuonUpdate{slice.master, slice.working, orthogonalize(directions), batch, guard,
                        rate * std::sqrt(tallness), rate * weight_decay_});
    }
    FlatSlice others = slice;
    others.rates[static_cast<size_t>(Role::matrix)] = 0;
    AdamWOptimizer::update(others, guard);  // which clears the matrices' gradients too
  }

 private:
  float momentum_, weight_decay_;
};

config::Keys keys(Config& config) {
  config::Keys all = AdamWOptimizer::keys(config);
  all.push_back(key("optimizer.momentum", config.own.get<MuonOptions>().momentum, config::kShare));
  return all;
}

void set_defaults(Config& config) {
  config.optimizer.lr = 0.02;
  config.optimizer.rates = {.embedding = 0.1, .output = 0.1, .vector = 0.1};  // AdamW's usual 0.002
}

}  // namespace

OptimizerKind muon_kind() {
  return {"muon", [](const Config& config) { return std::make_unique<Muon>(config); }, keys, set_defaults};
}

}  // namespace heed
