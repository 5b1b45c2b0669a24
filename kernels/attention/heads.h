// What every family of attention shares: spans of tokens, aligned rows, checks of arguments, and costs.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernels/map.h"
#include "kernels/strided.h"

namespace heed {

inline constexpr int kLargestHead = 256;
inline constexpr int kLongestSequence = 1 << 29;  // so that sums of three lengths fit an int

// Consecutive tokens.
struct Span {
  int begin, end;

  HEED_HOST_DEVICE bool is_empty() const { return end <= begin; }
  HEED_HOST_DEVICE int size() const { return end - begin; }
  HEED_HOST_DEVICE bool holds(int index) const { return begin <= index && index < end; }
  HEED_HOST_DEVICE bool holds(Span other) const { return begin <= other.begin && other.end <= end; }
  HEED_HOST_DEVICE Span operator&(Span other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
};

// The tokens, of `length`, that share this one's id_of(). Ids do not decrease, so it is a binary search.
template <class IdOf>
HEED_HOST_DEVICE Span run_around(int token, int length, const IdOf& id_of) {
  const int64_t id = id_of(token);
  const auto first_where = [&](Span span, bool equal) {
    while (!span.is_empty()) {
      const int middle = span.begin + span.size() / 2;
      span = (id_of(middle) == id) == equal ? Span{span.begin, middle} : Span{middle + 1, span.end};
    }
    return span.begin;
  };
  return {first_where({0, token}, true), first_where({token + 1, length}, false)};
}

inline bool has_aligned_rows(const Tensor& x) { return Strided(x).has_aligned_rows(); }

// A copy of x whose rows start at multiples of 16 bytes.
inline Tensor aligned_copy(const Tensor& x) {
  const Shape padded = with_width(x.shape(), round_up(x.size(-1), 8));
  Tensor packed = Tensor::empty(padded, x.dtype(), x.device()).slice(-1, 0, x.size(-1));
  copy(packed, x);
  return packed;
}

inline bool holds_integers(const Tensor& x) { return x.dtype() == DType::i32 || x.dtype() == DType::i64; }

inline void require_like(const char* name, const Tensor& x, const Shape& shape, const Tensor& model) {
  require(x && x.shape() == shape && x.dtype() == model.dtype() && x.device() == model.device(),
          "attention: ", name, " must be ", model.dtype(), ' ', shape, " on ", model.device(), ", got ", x);
}

inline void check_heads(const Tensor& q, const Tensor& k, const Tensor& v) {
  for (const auto& [name, x] : {std::pair{"q", &q}, {"k", &k}, {"v", &v}}) {
    require(*x && x->rank() == 4 && is_float(x->dtype()), "attention: ", name,
            " must be [batch, heads, length, dim] in fp32, bf16 or fp16, got ", *x);
    require(x->dtype() == q.dtype() && x->device() == q.device(), "attention: ", name,
            " must have the dtype and device of q, ", q, ", got ", *x);
    require(x->size(3) >= 1 && x->size(3) <= kLargestHead, "attention: the head size of ", name,
            " must be 1 to ", kLargestHead, ", got ", x->size(3));
    require(std::max(x->size(1), x->size(2)) <= kLongestSequence, "attention: the heads and the length of ",
            name, " must be at most ", kLongestSequence, ", got ", *x);
  }
  require(k.size(0) == q.size(0) && k.size(3) == q.size(3),
          "attention: k must have the batch and head size of q, ", q.shape(), ", got ", k.shape());
  require(k.size(1) > 0 && q.size(1) % k.size(1) == 0, "attention: the heads of k must divide the ",
          q.size(1), " heads of q, got ", k.size(1));
  require(std::equal(k.shape().begin(), k.shape().end() - 1, v.shape().begin()),
          "attention: v must have the batch, heads and length of k, ", k.shape(), ", got ", v.shape());
}

inline void check_softcap(float softcap) {
  require(softcap == 0 || (softcap > 0 && std::isnormal(softcap)),
          "attention: softcap must be positive and finite, or 0 for none, got ", softcap);
}

inline void check_gradient(const char* name, const Tensor& x, const Tensor& input) {
  require(!x || input, "attention: ", name, " was asked for, but that input was not given");
  if (x) require_like(name, x, input.shape(), input);
}

// What the backward of every kind with a softmax has, whatever its biases.
template <class Backward>
void check_softmax_gradients(const Backward& b) {
  require_like("the gradient of out", b.d_out, b.out.shape(), b.out);
  if (b.d_lse) require_like("the gradient of lse", b.d_lse, b.lse.shape(), b.lse);
  check_gradient("the gradient of q", b.dq, b.call.q);
  check_gradient("the gradient of k", b.dk, b.call.k);
  check_gradient("the gradient of v", b.dv, b.call.v);
}

// With a softmax, where a query sees so many keys on average.
template <class Forward>
Cost forward_cost(const Forward& f, double keys, const Tensor& bias = {}) {
  return {2 * keys * static_cast<double>(f.call.q.count() + f.out.count()),
          traffic({f.out, f.call.q, f.call.k, f.call.v, bias})};
}

template <class Backward>
Cost backward_cost(const Backward& b, double keys, const Tensor& bias = {}, const Tensor& d_bias = {}) {
  return {2 * keys * static_cast<double>(3 * b.call.q.count() + 2 * b.out.count()),
          traffic({b.dq, b.dk, b.dv, d_bias, b.d_out, b.out, b.call.q, b.call.k, b.call.v, bias})};
}

}  // namespace heed
