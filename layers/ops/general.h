// The general differentiable ops. A layer that is written with these needs no backward pass of its own.
// They take any strides, broadcast as NumPy does, and give a result in the dtype of their first argument.
#pragma once

#include <vector>

#include "core/tape.h"
#include "kernels/activation.h"
#include "kernels/dropout.h"

namespace heed {

// Elementwise
Var operator+(const Var& a, const Var& b);
Var operator-(const Var& a, const Var& b);
Var operator*(const Var& a, const Var& b);
Var operator/(const Var& a, const Var& b);
Var operator+(const Var& x, float shift);
Var operator*(const Var& x, float scale);
Var exp(const Var& x);
Var log(const Var& x);
Var sqrt(const Var& x);
Var abs(const Var& x);
Var tanh(const Var& x);
Var sigmoid(const Var& x);
Var softplus(const Var& x);  // log(1 + exp(x)), which never overflows
Var activate(const Var& x, ActivationKind kind);
Var where(const Tensor& condition, const Var& x, float otherwise);
Var dropout(const Var& x, const Dropout& settings);
Var cast(const Var& x, DType dtype);

// Shapes
Var reshape(const Var& x, const Shape& shape);
Var permute(const Var& x, const std::vector<int>& order);
Var transpose(const Var& x, int a, int b);
Var expand(const Var& x, const Shape& shape);
Var slice(const Var& x, int axis, int64_t begin, int64_t end);
Var cat(const std::vector<Var>& parts, int axis);
Var embedding(const Var& table, const Tensor& ids);  // the rows that int32 `ids` name

// Reductions
Var sum(const Var& x);            // an fp32 scalar
Var sum(const Var& x, int axis);  // the axis stays, with size 1
Var mean(const Var& x, int axis);
Var softmax(const Var& x);               // along the last axis
Var log_sum_exp(const Var& x);           // likewise, in fp32; the axis stays, with size 1
Var matmul(const Var& a, const Var& b);  // of the last two axes

// Losses. Each is a sum over the examples, as an fp32 scalar.
Var squared_error(const Var& x, const Var& target);
Var absolute_error(const Var& x, const Var& target);
Var cross_entropy(const Var& logits, const Tensor& targets);  // int32 targets; a negative one is not scored

}  // namespace heed
