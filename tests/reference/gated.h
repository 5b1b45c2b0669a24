// The gated recurrences, one token at a time in double precision, and the gradients of that.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

namespace heed::reference {

// Arrays are row-major. An optional one is empty if it is left out.
struct Gated {
  using Values = std::vector<double>;

  int64_t batch, heads, q_heads, k_heads, v_heads, length, dim, value_dim;
  Values q, k, v, beta, log_decay, initial_state, documents, d_out, d_state;
  double scale;
  bool reverse;

  Values out, state, dq, dk, dv, d_beta, d_log_decay, d_initial_state;
  double largest_decay_terms = 0;  // the Euclidean norm of those that add up to one element of d_log_decay

  void run() {
    out.assign(d_out.size(), 0), dq.assign(q.size(), 0), dk.assign(k.size(), 0), dv.assign(v.size(), 0);
    d_beta.assign(beta.size(), 0), d_log_decay.assign(batch * heads * length, 0);
    for (int64_t b = 0; b < batch; ++b) {
      for (int64_t h = 0; h < heads; ++h) run_head(b, h);
    }
  }

  // Where a token's numbers start, and the decay before it.
  struct Token {
    int64_t gate, q, k, v, out;
    double decay;
  };

  Token token(int64_t b, int64_t h, int64_t n) const {
    const int64_t t = reverse ? length - 1 - n : n, before = reverse ? t + 1 : t - 1;
    const auto row = [&](int64_t own_heads) {
      return (b * own_heads + h / (heads / own_heads)) * length + t;
    };
    const bool is_reset =
        !documents.empty() && n > 0 && documents[b * length + t] != documents[b * length + before];
    const double decay = is_reset ? 0 : log_decay.empty() ? 1 : std::exp(log_decay[row(heads)]);
    return {
        row(heads), row(q_heads) * dim, row(k_heads) * dim, row(v_heads) * value_dim, row(heads) * value_dim,
        decay};
  }

 private:
  template <class Body>
  void each(const Body& body) const {
    for (int64_t d = 0; d < dim; ++d) {
      for (int64_t c = 0; c < value_dim; ++c) body(d, c, d * value_dim + c);
    }
  }

  void run_head(int64_t b, int64_t h) {
    const int64_t size = dim * value_dim, first = (b * heads + h) * size;
    const auto of_head = [&](const Values& all) {
      return all.empty() ? Values(size) : Values(all.begin() + first, all.begin() + first + size);
    };
    const bool erases = !beta.empty();
    std::vector<Values> states = {of_head(initial_state)}, missing;
    for (int64_t n = 0; n < length; ++n) {
      const Token t = token(b, h, n);
      Values s = states.back(), r(v.begin() + t.v, v.begin() + t.v + value_dim);
      each([&](int64_t d, int64_t c, int64_t i) { s[i] *= t.decay, r[c] -= erases ? k[t.k + d] * s[i] : 0; });
      each([&](int64_t d, int64_t c, int64_t i) {
        s[i] += k[t.k + d] * (erases ? beta[t.gate] : 1) * r[c];
        out[t.out + c] += scale * q[t.q + d] * s[i];
      });
      states.push_back(std::move(s)), missing.push_back(std::move(r));
    }
    state.insert(state.end(), states.back().begin(), states.back().end());

    Values ds = of_head(d_state);
    for (int64_t n = length - 1; n >= 0; --n) {
      const Token t = token(b, h, n);
      const double share = erases ? beta[t.gate] : 1;
      Values du(value_dim);
      each([&](int64_t d, int64_t c, int64_t i) {
        dq[t.q + d] += scale * d_out[t.out + c] * states[n + 1][i];
        ds[i] += scale * d_out[t.out + c] * q[t.q + d];
        dk[t.k + d] += ds[i] * share * missing[n][c];
        du[c] += ds[i] * k[t.k + d];
      });
      for (int64_t c = 0; c < value_dim; ++c) {
        dv[t.v + c] += share * du[c];
        if (erases) d_beta[t.gate] += du[c] * missing[n][c];
      }
      double squares = 0;
      each([&](int64_t d, int64_t c, int64_t i) {
        if (erases)
          dk[t.k + d] -= share * du[c] * t.decay * states[n][i], ds[i] -= k[t.k + d] * share * du[c];
        ds[i] *= t.decay;
        d_log_decay[t.gate] += ds[i] * states[n][i];
        squares += std::pow(ds[i] * states[n][i], 2);
      });
      largest_decay_terms = std::max(largest_decay_terms, std::sqrt(squares));
    }
    d_initial_state.insert(d_initial_state.end(), ds.begin(), ds.end());
  }
};

}  // namespace heed::reference
