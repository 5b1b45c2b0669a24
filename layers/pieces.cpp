#include "layers/pieces.h"

#include <numeric>

#include "kernels/map.h"
#include "layers/ops/gradient.h"

namespace heed {
namespace {

constexpr int64_t kRowMultiple = 64;  // what the fused matmuls ask for

struct Piece {
  int64_t begin, end;
  Pass pass;

  // `whole` is contiguous.
  Tensor of(const Tensor& whole) const { return as_matrix(whole).slice(0, begin, end); }
};

void for_each_piece(int64_t rows, const Pass& pass, const std::function<void(const Piece&)>& body) {
  const int64_t size = round_up(ceil_div(rows, pass.pieces), kRowMultiple);
  // Dropout counts in examples. A piece counts in runs of rows that divide both it and an example, and the
  // longest such runs keep that count within what fp32 holds exactly.
  const int64_t of_example = rows / pass.examples, run = std::gcd(of_example, std::gcd(size, rows));
  const int64_t runs_in_example = of_example / run;
  for (int64_t begin = 0; begin < rows; begin += size) {
    Piece piece = {begin, std::min(begin + size, rows), pass};
    piece.pass.examples = (piece.end - begin) / run;
    if (pass.is_training()) {
      piece.pass.random_state = map(MapOp::copy, pass.random_state);
      const Tensor first = piece.pass.random_state.select(0, 2);
      const int64_t runs_before = begin / run;
      launch(Map{.op = MapOp::affine,
                 .out = first,
                 .a = first,
                 .scale = static_cast<float>(runs_in_example),
                 .shift = static_cast<float>(runs_before)});
    }
    body(piece);
  }
}

std::vector<Var> forward_in_pieces(const RowWise& tail, const std::vector<Var>& inputs, const Pass& pass) {
  std::vector<Var> results;
  for_each_piece(rows_of(inputs[0].value), pass, [&](const Piece& piece) {
    std::vector<Var> rows(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i) rows[i] = piece.of(inputs[i].value);
    const std::vector<Var> found = tail(rows, piece.pass);
    for (size_t i = 0; i < found.size(); ++i) {
      if (i == results.size()) results.emplace_back(empty_like(inputs[0].value));
      copy(piece.of(results[i].value), found[i].value);
    }
  });
  return results;
}

void backward_in_pieces(const RowWise& tail, const std::vector<Var>& inputs, std::vector<Tensor> arrived,
                        const Pass& pass) {
  for (Tensor& d : arrived) d = d ? contiguous(d) : d;
  std::vector<Tensor> gradients(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i)
    gradients[i] = inputs[i].grad ? empty_like(inputs[i].value) : Tensor();
  for_each_piece(rows_of(inputs[0].value), pass, [&](const Piece& piece) {
    Tape tape;
    std::vector<Var> rows(inputs.size());
    for (size_t i = 0; i < inputs.size(); ++i)
      rows[i] = gradients[i] ? Var::with_gradient(piece.of(inputs[i].value)) : piece.of(inputs[i].value);
    const std::vector<Var> found = tail(rows, piece.pass);
    for (size_t i = 0; i < found.size(); ++i) {
      if (arrived[i]) add_gradient(found[i].grad, piece.of(arrived[i]));
    }
    tape.backward();
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!gradients[i]) continue;
      const Tensor &own = piece.of(gradients[i]), &sum = rows[i].grad->sum;
      sum ? copy(own, sum) : fill(own, 0);
    }
  });
  for (size_t i = 0; i < inputs.size(); ++i) add_gradient(inputs[i].grad, gradients[i]);
}

}  // namespace

std::vector<Var> recompute_in_pieces(const Segment& head, const RowWise& tail, const std::vector<Var>& inputs,
                                     const Pass& pass) {
  const auto body = [=, count = std::make_shared<size_t>()](const std::vector<Var>& given) {
    std::vector<Var> middle = head(given);
    if (pass.pieces == 1) return tail(middle, pass);
    for (Var& x : middle) x.value = contiguous(x.value);
    if (!Tape::is_recording()) {
      std::vector<Var> results = forward_in_pieces(tail, middle, pass);
      *count = results.size();
      return results;
    }
    // The second run needs only somewhere for the results' gradients to arrive, so an input stands in for
    // their values. The tail's parameters need their gradients even if its inputs are constants.
    return record(
        std::vector(*count, middle[0].value), {std::make_shared<Gradient>()},
        [=](const std::vector<Tensor>& arrived) { backward_in_pieces(tail, middle, arrived, pass); });
  };
  return recompute(body, inputs);
}

}  // namespace heed
