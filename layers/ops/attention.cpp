#include "layers/ops/attention.h"

#include <algorithm>
#include <array>
#include <utility>

#include "kernels/generate.h"
#include "kernels/head_norm.h"
#include "kernels/map.h"
#include "layers/ops/general.h"
#include "layers/ops/gradient.h"

namespace heed {
namespace {

// Both ops start here, so that they refuse the same calls.
AttentionForward checked_forward(const Heads& heads, const AttentionCall& options,
                                 const AttentionExtras& extras) {
  AttentionForward kernel = {.call = with_inputs(options, heads, extras)};
  const Tensor &q = heads.q.value, &v = heads.v.value;
  if (q.rank() == 4 && v.rank() == 4) {
    kernel.out = empty_heads(q, v.size(3));
    kernel.lse = Tensor::empty({q.size(0), q.size(1), q.size(2)}, DType::f32, q.device());
  }
  kernel.check();
  return kernel;
}

// [keys]: each key's position, plus `shift`.
Tensor key_positions(const AttentionCall& call, int64_t shift = 0) {
  return generate({call.k.size(2)}, call.k.device(), Counting{shift});
}

// [queries, 1]: each query's position among the keys, plus `shift`.
Tensor query_positions(const AttentionCall& call, int64_t shift = 0) {
  return generate({call.q.size(2), 1}, call.q.device(), Counting{call.k.size(2) - call.q.size(2) + shift});
}

Var with_biases(Var scores, const AttentionCall& call, const AttentionExtras& extras) {
  if (!call.bias && !call.relative_bias && !call.alibi_slopes) return scores;
  scores = cast(scores, DType::f32);  // In 16 bits a large bias would round the score away.
  if (call.bias) scores = scores + (extras.bias ? extras.bias : call.bias);
  const Tensor distances = map(MapOp::subtract, key_positions(call), query_positions(call));
  if (call.relative_bias) {
    const Var table = cast(extras.relative_bias ? extras.relative_bias : call.relative_bias, DType::f32);
    const float radius = static_cast<float>(table.size(1) - 1) / 2;
    const Tensor entries = Tensor::empty(distances.shape(), DType::i32, distances.device());
    launch(Map{.op = MapOp::clamp, .out = entries, .a = distances, .scale = radius, .shift = radius});
    scores = scores + permute(embedding(transpose(table, 0, 1), entries), {2, 0, 1});
  }
  if (call.alibi_slopes)
    scores = scores - abs(distances) * reshape(call.alibi_slopes, {call.q.size(1), 1, 1});
  return scores;
}

Var with_masks(Var scores, const AttentionCall& call) {
  const auto keep = [&](const Tensor& seen) { scores = where(seen, scores, -kInfinity); };
  const auto keep_if_at_most = [&](const Tensor& a, const Tensor& b) { keep(map(MapOp::less_equal, a, b)); };
  const int64_t batch = call.k.size(0);
  const int64_t keys = call.k.size(2);
  const int64_t left = std::min(call.window_left, keys);
  const int64_t right = call.causal ? 0 : std::min(call.window_right, call.q.size(2));
  if (left >= 0) keep_if_at_most(query_positions(call, -left), key_positions(call));
  if (right >= 0) keep_if_at_most(key_positions(call), query_positions(call, right));
  if (call.key_lengths) keep_if_at_most(key_positions(call, 1), reshape(call.key_lengths, {batch, 1, 1, 1}));
  if (call.mask) keep(call.mask);
  if (call.documents) {
    const Tensor ids = reshape(call.documents, {batch, 1, 1, keys});
    const Tensor same = Tensor::empty({batch, 1, keys, keys}, DType::u8, ids.device());
    launch(Map{.op = MapOp::equal, .out = same, .a = ids, .b = ids.transpose(2, 3)});
    keep(same);
  }
  return scores;
}

}  // namespace

AttentionCall with_inputs(AttentionCall call, const Heads& heads, const AttentionExtras& extras) {
  call.q = heads.q.value;
  call.k = heads.k.value;
  call.v = heads.v.value;
  if (extras.bias) call.bias = extras.bias.value;
  if (extras.relative_bias) call.relative_bias = extras.relative_bias.value;
  if (extras.sinks) call.sinks = extras.sinks.value;
  if (extras.memory_keys || extras.memory_values) {
    call.memory_keys = extras.memory_keys.value;
    call.memory_values = extras.memory_values.value;
    call.memory_site = extras.memory_site;
  }
  return call;
}

Heads split_heads(const Var& packed, int64_t kv_heads) {
  require(packed.value.rank() == 4 && kv_heads >= 1 && packed.size(2) > 2 * kv_heads,
          "split_heads: ", packed.value, " does not hold queries and ", kv_heads, " key heads");
  const int64_t heads = packed.size(2) - 2 * kv_heads;
  const std::array<int64_t, 4> bounds = {0, heads, heads + kv_heads, heads + 2 * kv_heads};
  const auto part = [bounds](const Tensor& whole, int i) {
    return whole.slice(2, bounds[i], bounds[i + 1]).transpose(1, 2);
  };

  const auto d_packed = std::make_shared<Tensor>();  // allocated when backward first needs it
  const auto place = [part, d_packed, grad = packed.grad](int i) {
    if (!*d_packed) *d_packed = Tensor::empty(grad->shape, grad->dtype, grad->device);
    return part(*d_packed, i);
  };
  const auto backward = [place, d_packed, grad = packed.grad](const std::vector<Tensor>& arrived) {
    for (int i = 0; i < 3; ++i) {
      if (!arrived[i]) fill(place(i), 0);
      if (arrived[i] && arrived[i].raw() != place(i).raw()) copy(place(i), arrived[i]);
    }
    add_gradient(grad, std::exchange(*d_packed, {}));
  };
  const std::vector<Var> parts =
      record({part(packed.value, 0), part(packed.value, 1), part(packed.value, 2)}, {packed.grad}, backward);
  for (int i = 0; i < 3 && parts[i].grad; ++i) parts[i].grad->place = [place, i] { return place(i); };
  return {parts[0], parts[1], parts[2]};
}

Tensor empty_heads(const Tensor& queries, int64_t size) {
  require(queries.rank() == 4, "attention: expected [batch, heads, length, size], got ", queries);
  const Shape shape = {queries.size(0), queries.size(2), queries.size(1), size};
  return Tensor::empty(shape, queries.dtype(), queries.device()).transpose(1, 2);
}

Var head_norm(const Var& heads, const Var& weight, const Tensor& sinusoids, float epsilon) {
  const auto with_dense_rows = [](const Tensor& t) { return t.stride(-1) == 1 ? t : contiguous(t); };
  const Tensor x = with_dense_rows(heads.value), scale = contiguous(weight.value);
  const Tensor out = empty_heads(x, x.size(-1));
  launch(HeadNorm{out, x, scale, sinusoids, epsilon});
  return record(out, {heads.grad, weight.grad},
                [=, x_grad = heads.grad, weight_grad = weight.grad](const Tensor& dy) {
                  const Tensor dx = x_grad ? gradient_destination(x_grad) : empty_like(x);
                  const Tensor d_weight = gradient_accumulator(weight_grad), d_out = with_dense_rows(dy);
                  launch(HeadNormBackward{dx, d_weight, d_out, x, scale, sinusoids, epsilon});
                  add_gradient(x_grad, dx);
                  add_gradient(weight_grad, d_weight);
                });
}

Attended flash_attention(const Heads& heads, const AttentionCall& options, const AttentionExtras& extras) {
  const AttentionForward forward = checked_forward(heads, options, extras);
  launch(forward);
  const auto backward = [forward](const auto& d, const auto& arrived) {
    launch(AttentionBackward{d[0], d[1], d[2], d[3], d[4], arrived[0], arrived[1], forward.out, forward.lse,
                             forward.call, d[5], d[6], d[7]});
  };
  const std::vector grads = {heads.q.grad,
                             heads.k.grad,
                             heads.v.grad,
                             extras.bias.grad,
                             extras.relative_bias.grad,
                             extras.sinks.grad,
                             extras.memory_keys.grad,
                             extras.memory_values.grad};
  const std::vector<Var> results = record_kernel({forward.out, forward.lse}, grads, backward);
  return {results[0], extras.return_lse ? results[1] : Var()};
}

Attended full_attention(const Heads& heads, const AttentionCall& options, const AttentionExtras& extras) {
  constexpr int64_t kLongest = 1 << 23;  // positions and table entries are counted in fp32
  const AttentionCall call = checked_forward(heads, options, extras).call;
  const auto& [q, k, v] = heads;
  const int64_t queries = q.size(2);
  require(std::max({queries, k.size(2), call.relative_bias ? call.relative_bias.size(1) : 0}) <= kLongest,
          "full attention takes at most ", kLongest, " queries, keys and relative biases; use flash");
  // The query heads that share a key head are stacked into one long sequence of queries.
  const auto grouped = [&, kv_heads = k.size(1)](const Var& x) {
    return reshape(x, {x.size(0), kv_heads, -1, x.size(3)});
  };
  const auto ungrouped = [&, count = q.size(1)](const Var& x) {
    return reshape(x, {x.size(0), count, queries, x.size(3)});
  };

  const DType dtype = q.value.dtype();
  const auto scores_of = [&, scaled = grouped(q * call.scale)](const Var& keys) {
    const Var dots = ungrouped(matmul(scaled, transpose(keys, -2, -1)));
    return call.softcap == 0 ? dots : tanh(cast(dots, DType::f32) * (1 / call.softcap)) * call.softcap;
  };
  const auto dropped = [](const Var& weights, const Dropout& dropout) {
    if (!dropout) return weights;
    const Tensor factors = empty_like(weights.value);
    launch(AttentionDropoutFactors{factors, dropout});
    return weights * factors;
  };
  const auto either = [](const Var& extra, const Tensor& own) { return extra ? extra : Var(own); };

  // The memory's scores and the sink are further columns.
  std::vector<Var> columns = {with_masks(with_biases(scores_of(k), call, extras), call)};
  if (call.memory_keys)
    columns.push_back(scores_of(cast(either(extras.memory_keys, call.memory_keys), dtype)));
  if (call.sinks)
    columns.push_back(
        expand(reshape(either(extras.sinks, call.sinks), {-1, 1, 1}), with_width(q.shape(), 1)));
  const Var scores = call.has_extra_keys() ? cat(columns, 3) : columns[0];
  columns.clear();
  const Var all = cast(softmax(scores), dtype);
  const Var weights = dropped(call.has_extra_keys() ? slice(all, 3, 0, k.size(2)) : all, call.dropout);
  Var out = matmul(grouped(weights), v);
  if (call.memory_keys) {
    const Var of_memory = slice(all, 3, k.size(2), k.size(2) + call.memory_keys.size(1));
    out = out + matmul(grouped(dropped(of_memory, call.memory_dropout())),
                       cast(either(extras.memory_values, call.memory_values), dtype));
  }
  return {ungrouped(out),
          extras.return_lse ? reshape(log_sum_exp(scores), {q.size(0), q.size(1), queries}) : Var(), weights};
}

Var merge_attention(const Attended& first, const Attended& second) {
  require(first.lse && second.lse && first.out.shape() == second.out.shape(),
          "merge_attention: expected two outputs of one shape, each with its lse, got ", first.out.value,
          " and ", second.out.value);
  const Shape column = with_width(first.out.shape(), 1);
  const Var shares = softmax(cat({reshape(first.lse, column), reshape(second.lse, column)}, -1));
  return first.out * slice(shares, -1, 0, 1) + second.out * slice(shares, -1, 1, 2);
}

}  // namespace heed
