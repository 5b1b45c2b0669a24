// The checks of the arguments, and their translation into a Problem.
#include "kernels/attention/softmax/attention.h"

#include "kernels/attention/softmax/extra_keys.h"
#include "kernels/attention/softmax/problem.h"
#include "kernels/attention/softmax/tiers.h"

namespace heed {

using namespace flash;

namespace {

Shape weights_shape(const AttentionCall& call) {
  return {call.q.size(0), call.q.size(1), call.q.size(2), call.k.size(2)};
}

bool broadcasts_to(const Tensor& x, const Shape& shape) {
  return x.rank() <= 4 && std::equal(x.shape().rbegin(), x.shape().rend(), shape.rbegin(),
                                     [](int64_t size, int64_t whole) { return size == 1 || size == whole; });
}

Device check_call(const AttentionCall& call) {
  check_heads(call.q, call.k, call.v);
  const Device device = call.q.device();
  const Shape weights = weights_shape(call);
  const auto option = [&](const char* name, const Tensor& x, bool is_right, const auto&... rule) {
    if (!x) return;
    require(is_right, "attention: ", name, " must ", rule..., ", got ", x);
    require(x.device() == device, "attention: ", name, " must be on ", device, ", as q is, got ", x);
  };
  const auto adds_to_scores = [&](const Tensor& x) {
    return x.dtype() == call.q.dtype() || x.dtype() == DType::f32;
  };
  const Tensor& table = call.relative_bias;
  option("bias", call.bias, broadcasts_to(call.bias, weights), "broadcast to ", weights);
  option("bias", call.bias, adds_to_scores(call.bias), "be fp32 or have the dtype of q, ", call.q.dtype());
  option("relative_bias", table,
         table.rank() == 2 && table.size(0) == weights[1] && table.size(1) % 2 == 1 &&
             table.size(1) <= 2 * kLongestSequence,
         "be [", weights[1], ", 2R + 1]: a row of odd length for each head");
  option("relative_bias", table, adds_to_scores(table), "be fp32 or have the dtype of q, ", call.q.dtype());
  option("alibi_slopes", call.alibi_slopes,
         call.alibi_slopes.shape() == Shape{weights[1]} && is_float(call.alibi_slopes.dtype()), "be [",
         weights[1], "]: a float for each head");
  option("mask", call.mask, broadcasts_to(call.mask, weights) && call.mask.dtype() == DType::u8,
         "be boolean and broadcast to ", weights);
  option("key_lengths", call.key_lengths,
         call.key_lengths.shape() == Shape{weights[0]} && holds_integers(call.key_lengths),
         "be int32 or int64 [", weights[0], "]");
  require(!call.documents || weights[2] == weights[3],
          "attention: documents needs as many queries as keys, got ", weights[2], " and ", weights[3]);
  option("documents", call.documents,
         call.documents.shape() == Shape{weights[0], weights[3]} && holds_integers(call.documents),
         "be int32 or int64 [", weights[0], ", ", weights[3], "]");
  require(call.window_left >= -1 && call.window_right >= -1,
          "attention: each side of window must be at least 0, or -1 for no limit, got (", call.window_left,
          ", ", call.window_right, ")");
  require(std::isfinite(call.scale), "attention: scale must be finite, got ", call.scale);
  check_softcap(call.softcap);
  option("sinks", call.sinks, call.sinks.shape() == Shape{weights[1]}, "be [", weights[1],
         "]: a score for each head");
  option("sinks", call.sinks, adds_to_scores(call.sinks), "be fp32 or have the dtype of q, ", call.q.dtype());
  require(!call.memory_keys == !call.memory_values,
          "attention: memory_keys and memory_values must come together");
  const int64_t count = call.memory_keys.rank() == 3 ? call.memory_keys.size(1) : 0;
  const auto memory = [&](const char* name, const Tensor& x, const Tensor& own) {
    option(name, x,
           count >= 1 && count <= kMostMemoryKeys && x.shape() == Shape{own.size(1), count, own.size(3)},
           "be [", own.size(1), ", E, ", own.size(3), "], with one E from 1 to ", kMostMemoryKeys);
    option(name, x, adds_to_scores(x), "be fp32 or have the dtype of q, ", call.q.dtype());
  };
  memory("memory_keys", call.memory_keys, call.k);
  memory("memory_values", call.memory_values, call.v);
  return device;
}

void check_dropout(const Dropout& dropout, const Tensor& batch) {
  dropout.check(batch.device());
  require(dropout.examples > 0 && (!dropout || batch.size(0) % dropout.examples == 0),
          "attention: the batch, ", batch.size(0), ", must be a multiple of dropout's examples, got ",
          dropout.examples);
}

// Only the CPU checks this: a pass on a GPU cannot wait for the answer.
void check_order(const Tensor& documents) {
  if (!documents || documents.device() != Device::cpu || is_dry_run()) return;
  const Strided ids(documents);
  for (int64_t b = 0; b < documents.size(0); ++b) {
    for (int64_t i = 1; i < documents.size(1); ++i) {
      const int64_t before = ids.load_integer(ids.offset(0, 0, b, i - 1));
      const int64_t id = ids.load_integer(ids.offset(0, 0, b, i));
      require(before <= id, "attention: documents must not decrease along a row, got ", id, " after ", before,
              " at [", b, ", ", i, "]");
    }
  }
}

Device check_results(const AttentionCall& call, const Tensor& out, const Tensor& lse) {
  const Device device = check_call(call);
  check_order(call.documents);
  check_dropout(call.dropout, call.q);
  require_like("out", out, with_width(call.q.shape(), call.v.size(3)), call.q);
  require_dense("attention: lse", lse, {out.size(0), out.size(1), out.size(2)}, DType::f32, device);
  return device;
}

int size_as_int(const Tensor& x, int axis) { return static_cast<int>(x.size(axis)); }

Pattern pattern_of(const AttentionCall& call, bool shifts) {
  const int64_t unlimited = call.q.size(2) + call.k.size(2);
  const auto side = [&](int64_t size) {
    return static_cast<int>(size < 0 ? unlimited : std::min(size, unlimited));
  };
  return {size_as_int(call.q, 2),
          size_as_int(call.k, 2),
          side(call.window_left),
          call.causal ? 0 : side(call.window_right),
          Strided(call.key_lengths),
          Strided(call.documents),
          shifts};
}

ExtraKeys extra_keys_of(const AttentionCall& call) {
  const int count = call.memory_keys ? size_as_int(call.memory_keys, 1) : 0;
  return {Strided(call.sinks), Strided(call.memory_keys), Strided(call.memory_values), count,
          WeightDropout(count > 0 ? call.memory_dropout() : Dropout(), with_width(call.q.shape(), count))};
}

// The mean number of keys that a query sees. Masks and documents are on the device, and are not counted.
double keys_seen(const AttentionCall& call) {
  const int64_t queries = call.q.size(2), keys = call.k.size(2);
  int64_t pairs = 0;
  for (int64_t at = keys - queries; at < keys; ++at) {
    const int64_t left = call.window_left < 0 ? keys : call.window_left;
    const int64_t right = call.causal ? 0 : call.window_right < 0 ? queries + keys : call.window_right;
    pairs += std::max<int64_t>(0, std::min(keys, at + right + 1) - std::max<int64_t>(0, at - left));
  }
  return static_cast<double>(pairs) / static_cast<double>(std::max<int64_t>(queries, 1));
}

}  // namespace

Problem::Problem(const AttentionCall& call, bool window_shifts)
    : batch(call.q.size(0)),
      heads(size_as_int(call.q, 1)),
      key_heads(size_as_int(call.k, 1)),
      group(heads / key_heads),
      dim(size_as_int(call.q, 3)),
      value_dim(size_as_int(call.v, 3)),
      scale(call.scale),
      softcap(call.softcap),
      q(call.q),
      k(call.k),
      v(call.v),
      pattern(pattern_of(call, window_shifts)),
      bias{Strided(call.bias), Strided(call.mask), Strided(call.relative_bias), Strided(call.alibi_slopes),
           call.relative_bias ? size_as_int(call.relative_bias, 1) / 2 : 0},
      dropout(call.dropout, weights_shape(call)),
      extra(extra_keys_of(call)) {}

Device AttentionForward::check() const { return check_results(call, out, lse); }

Device AttentionBackward::check() const {
  const Device device = check_results(call, out, lse);
  check_softmax_gradients(*this);
  check_gradient("the gradient of bias", d_bias, call.bias);
  check_gradient("the gradient of relative_bias", d_relative_bias, call.relative_bias);
  check_gradient("the gradient of sinks", d_sinks, call.sinks);
  check_gradient("the gradient of memory_keys", d_memory_keys, call.memory_keys);
  check_gradient("the gradient of memory_values", d_memory_values, call.memory_values);
  return device;
}

Cost AttentionForward::cost() const { return forward_cost(*this, keys_seen(call), call.bias); }
Cost AttentionBackward::cost() const { return backward_cost(*this, keys_seen(call), call.bias, d_bias); }

void AttentionForward::cuda() const {
  kTiers.forward(*this);
  merge_extra_keys(*this);
}

void AttentionBackward::cuda() const {
  kTiers.backward(*this);
  differentiate_extra_keys(*this);
}

int64_t AttentionBackward::scratch() const {
  return out.device() == Device::cuda ? kTiers.scratch(*this, TierTarget::current()) : 0;
}

Device AttentionDropoutFactors::check() const {
  require(out && out.rank() == 4 && is_float(out.dtype()) && out.is_contiguous() &&
              std::max(out.size(2), out.size(3)) <= kLongestSequence,
          "attention: dropout's factors must be contiguous floats [batch, heads, queries, keys], got ", out);
  check_dropout(dropout, out);
  return out.device();
}

AttentionKernel attention_kernel(const AttentionCall& call, bool has_d_lse) {
  return check_call(call) == Device::cpu ? cpu_kernel() : report(call, has_d_lse, TierTarget::current());
}

}  // namespace heed
