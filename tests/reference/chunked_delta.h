// The delta rule as plain code computes it in 16 bits: 64 tokens at a time, with the operands of each matmul
// rounded, forward and backward. Its error is the yardstick where the recurrence magnifies rounding.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>

#include "reference/gated.h"

namespace heed::reference {

class ChunkedDelta {
 public:
  // Replaces the results of `call`.
  static Gated of(Gated call, const std::function<double(double)>& round) {
    for (auto* x : {&call.out, &call.dq, &call.dk, &call.dv, &call.d_beta, &call.d_log_decay})
      std::ranges::fill(*x, 0);
    for (int64_t i = 0; i < call.batch * call.heads; ++i) ChunkedDelta(round).run_head(call, i);
    return call;
  }

 private:
  using Values = Gated::Values;

  // A matrix and its gradient. An axis of size 1 broadcasts.
  struct Node {
    int64_t rows, columns;
    Values value = Values(rows * columns), grad = value;

    int64_t at(int64_t i, int64_t j) const { return (rows == 1 ? 0 : i) * columns + (columns == 1 ? 0 : j); }
  };

  explicit ChunkedDelta(std::function<double(double)> round) : round_(std::move(round)) {}

  // Runs `visit(i, j, the result's element, its gradient, is_backward)` now, when that gradient is 0,
  // and again in backward.
  template <class Visit>
  Node& op(int64_t rows, int64_t columns, const Visit& visit) {
    Node& y = nodes_.emplace_back(Node{rows, columns});
    const auto pass = [&y, visit](bool back) {
      for (int64_t n = 0; n < y.rows * y.columns; ++n)
        visit(n / y.columns, n % y.columns, y.value[n], y.grad[n], back);
    };
    pass(false);
    tape_.emplace_back([pass] { pass(true); });
    return y;
  }

  template <class Formula>
  Node& constant(int64_t rows, int64_t columns, const Formula& formula) {
    return op(rows, columns, [formula](int64_t i, int64_t j, double& y, double, bool) { y = formula(i, j); });
  }

  // Row i starts at starts[i], in `values` and in `grads`.
  Node& input(const Values& values, Values& grads, const std::vector<int64_t>& starts, int64_t columns) {
    return op(std::ssize(starts), columns,
              [&, starts](int64_t i, int64_t j, double& y, double dy, bool back) {
                back ? grads[starts[i] + j] += dy : y = values[starts[i] + j];
              });
  }

  Node& transposed(Node& x) {
    return op(x.columns, x.rows, [&](int64_t i, int64_t j, double& y, double dy, bool back) {
      back ? x.grad[x.at(j, i)] += dy : y = x.value[x.at(j, i)];
    });
  }

  Node& plus(Node& a, Node& b, double sign = 1) {
    return op(std::max(a.rows, b.rows), std::max(a.columns, b.columns),
              [&, sign](int64_t i, int64_t j, double& y, double dy, bool) {
                y = a.value[a.at(i, j)] + sign * b.value[b.at(i, j)];
                a.grad[a.at(i, j)] += dy, b.grad[b.at(i, j)] += sign * dy;
              });
  }

  Node& times(Node& a, Node& b) {
    return op(std::max(a.rows, b.rows), std::max(a.columns, b.columns),
              [&](int64_t i, int64_t j, double& y, double dy, bool) {
                const int64_t in_a = a.at(i, j), in_b = b.at(i, j);
                y = a.value[in_a] * b.value[in_b];
                a.grad[in_a] += dy * b.value[in_b], b.grad[in_b] += dy * a.value[in_a];
              });
  }

  Node& exp(Node& x) {
    return op(x.rows, x.columns, [&](int64_t i, int64_t j, double& y, double dy, bool) {
      y = std::exp(x.value[x.at(i, j)]), x.grad[x.at(i, j)] += dy * y;
    });
  }

  Node& rounded(Node& x) {
    return op(x.rows, x.columns, [&](int64_t i, int64_t j, double& y, double dy, bool) {
      y = round_(x.value[x.at(i, j)]), x.grad[x.at(i, j)] += round_(dy);
    });
  }

  Node& exact_product(Node& a, Node& b) {
    return op(a.rows, b.columns, [&](int64_t i, int64_t j, double& y, double dy, bool) {
      y = 0;
      for (int64_t n = 0; n < b.rows; ++n) {
        const int64_t in_a = a.at(i, n), in_b = b.at(n, j);
        y += a.value[in_a] * b.value[in_b];
        a.grad[in_a] += dy * b.value[in_b], b.grad[in_b] += dy * a.value[in_a];
      }
    });
  }

  Node& product(Node& a, Node& b) { return rounded(exact_product(rounded(a), rounded(b))); }

  // (I + x)⁻¹, by forward substitution.
  Node& inverse(Node& x) {
    const int64_t size = x.rows;
    Node* result = &constant(size, size, [](int64_t i, int64_t j) { return static_cast<double>(i == j); });
    for (int64_t row = 1; row < size; ++row) {
      Node& only = constant(size, 1, [row](int64_t i, int64_t) { return static_cast<double>(i == row); });
      result = &plus(*result, times(only, exact_product(exact_product(transposed(only), x), *result)), -1);
    }
    return *result;
  }

  void run_head(Gated& c, int64_t head) {
    const int64_t size = c.dim * c.value_dim;
    const auto of_head = [&](const Values& all) {
      return all.empty() ? Values(size) : Values(all.begin() + head * size, all.begin() + (head + 1) * size);
    };
    Node& first_state = nodes_.emplace_back(Node{c.dim, c.value_dim, of_head(c.initial_state), Values(size)});
    Node* state = &first_state;
    Values logs(c.d_log_decay.size());
    for (int64_t first = 0; first < c.length; first += 64) {
      const int64_t rows = std::min<int64_t>(64, c.length - first);
      const auto starts = [&](int64_t Gated::Token::*field) {
        std::vector<int64_t> all;
        for (int64_t n = first; n < first + rows; ++n) {
          const Gated::Token token = c.token(head / c.heads, head % c.heads, n);
          logs[token.gate] = std::max(std::log(token.decay), -200.0);
          all.push_back(token.*field);
        }
        return all;
      };
      Node& q = times(input(c.q, c.dq, starts(&Gated::Token::q), c.dim),
                      constant(1, 1, [&c](int64_t, int64_t) { return c.scale; }));
      Node& k = input(c.k, c.dk, starts(&Gated::Token::k), c.dim);
      Node& v = input(c.v, c.dv, starts(&Gated::Token::v), c.value_dim);
      Node& beta = input(c.beta, c.d_beta, starts(&Gated::Token::gate), 1);
      Node& own_logs = input(logs, c.d_log_decay, starts(&Gated::Token::gate), 1);
      Node& lower = constant(rows, rows, [](int64_t i, int64_t j) { return static_cast<double>(j <= i); });
      Node& below = constant(rows, rows, [](int64_t i, int64_t j) { return static_cast<double>(j < i); });
      Node& faded = exact_product(lower, own_logs);
      Node& last = exact_product(constant(1, rows, [](int64_t, int64_t) { return 1; }), own_logs);
      Node& decay = times(lower, exp(times(lower, plus(faded, transposed(faded), -1))));

      Node& overlaps = times(times(beta, below), times(decay, product(k, transposed(k))));
      Node& missing = plus(v, times(exp(faded), product(k, *state)), -1);
      Node& u = product(inverse(overlaps), times(beta, missing));
      Node& out =
          plus(times(exp(faded), product(q, *state)), product(times(decay, product(q, transposed(k))), u));
      state = &plus(times(exp(last), *state), product(transposed(k), times(exp(plus(last, faded, -1)), u)));
      const std::vector<int64_t> out_starts = starts(&Gated::Token::out);
      for (int64_t n = 0; n < rows * c.value_dim; ++n) {
        const int64_t place = out_starts[n / c.value_dim] + n % c.value_dim;
        c.out[place] = round_(out.value[n]), out.grad[n] = c.d_out[place];
      }
    }
    std::ranges::copy(state->value, c.state.begin() + head * size);
    state->grad = of_head(c.d_state);
    std::for_each(tape_.rbegin(), tape_.rend(), [](const auto& step) { step(); });
    std::ranges::copy(first_state.grad, c.d_initial_state.begin() + head * size);
  }

  std::function<double(double)> round_;
  std::deque<Node> nodes_;
  std::vector<std::function<void()>> tape_;
};

}  // namespace heed::reference
