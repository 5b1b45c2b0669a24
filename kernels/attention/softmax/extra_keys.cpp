#include "kernels/attention/softmax/extra_keys.h"

#include "kernels/attention/softmax/problem.h"
#include "kernels/cpu.h"
#include "kernels/sum.h"

namespace heed::flash {
namespace {

// A row of a tensor, or nothing if its width is 0.
struct Features {
  int width = 0;
  float at[kLargestHead];

  void load(const Strided& x, int64_t offset, int count) {
    width = count;
    if (x.dtype == DType::f32 && x.stride[3] == 1) return void(std::copy_n(x.at<float>(offset), width, at));
    for (int d = 0; d < width; ++d) at[d] = x.load(offset + d * x.stride[3]);
  }

  void store(const Strided& x, int64_t offset) const {
    for (int d = 0; d < width; ++d) x.store(offset + d * x.stride[3], at[d]);
  }

  float dot(const Features& other) const {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int d = 0; d < width; ++d) sum += at[d] * other.at[d];
    return sum;
  }

  void add_to(float* sums, float factor) const {
    for (int d = 0; d < width; ++d) sums[d] += factor * at[d];
  }
};

struct HeadMemory {
  Features keys[kMostMemoryKeys], values[kMostMemoryKeys];

  HeadMemory(const Problem& p, int h) {
    for (int e = 0; e < p.extra.count; ++e) {
      keys[e].load(p.extra.keys, p.extra.keys.offset(0, h / p.group, e), p.dim);
      values[e].load(p.extra.values, p.extra.values.offset(0, h / p.group, e), p.value_dim);
    }
  }
};

// The count follows from the shapes alone, so any number of threads gives the same sums.
int cpu_parts(const AttentionCall& call) {
  return static_cast<int>(std::clamp<int64_t>(call.q.size(0) * call.q.size(2) / 256, 1, 256));
}

// Calls visit(task, memory, b, h, query) for each row.
template <class Visit>
void for_rows(const Problem& p, int parts, const Visit& visit) {
  const int64_t queries = p.pattern.queries, rows = p.batch * queries;
  parallel_for(int64_t{p.heads} * parts, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const auto h = static_cast<int>(task / parts);
      const HeadMemory memory(p, h);
      for (int64_t row = rows * (task % parts) / parts; row < rows * (task % parts + 1) / parts; ++row)
        visit(task, memory, row / queries, h, static_cast<int>(row % queries));
    }
  });
}

void merge_on_cpu(const AttentionForward& forward) {
  const Problem p(forward.call);
  const Strided out(forward.out);
  auto* all_lse = forward.lse.data<float>();
  for_rows(p, cpu_parts(forward.call), [&](int64_t, const HeadMemory& memory, int64_t b, int h, int query) {
    Features q, sum;
    q.load(p.q, p.q.offset(b, h, query), p.dim);
    sum.load(out, out.offset(b, h, query), p.value_dim);
    float& lse = all_lse[p.row_index(b, h, query)];
    float scores[kMostMemoryKeys], largest = std::max({kLowestScore, lse, p.extra.sink(h)});
    for (int e = 0; e < p.extra.count; ++e) {
      scores[e] = p.softcap.of(q.dot(memory.keys[e]) * p.scale);
      largest = std::max(largest, scores[e]);
    }
    const float of_tokens = weight_of(lse, largest);
    float total = of_tokens + weight_of(p.extra.sink(h), largest);
    for (int e = 0; e < p.extra.count; ++e) total += scores[e] = weight_of(scores[e], largest);
    for (int d = 0; d < p.value_dim; ++d) sum.at[d] *= normalizer_of(total, of_tokens);
    for (int e = 0; e < p.extra.count; ++e)
      memory.values[e].add_to(sum.at, scores[e] / total * p.extra.dropout.factor_at(b, h, query, e));
    sum.store(out, out.offset(b, h, query));
    lse = lse_of(largest, total);
  });
}

void differentiate_on_cpu(const AttentionBackward& backward, const ExtraKeySums& sums) {
  const Problem p(backward.call);
  const Gradients g(backward, {});
  for_rows(p, sums.parts, [&](int64_t task, const HeadMemory& memory, int64_t b, int h, int query) {
    Features q, out, d_out, dq;
    q.load(p.q, p.q.offset(b, h, query), p.dim);
    out.load(g.out, g.out.offset(b, h, query), p.value_dim);
    d_out.load(g.d_out, g.d_out.offset(b, h, query), p.value_dim);
    if (g.dq) dq.load(g.dq, g.dq.offset(b, h, query), p.dim);
    const RowTerms terms = row_terms(p, g, b, h, query, out.dot(d_out));
    sums.sinks[task] += d_score_of(weight_of(p.extra.sink(h), terms.lse), 0, terms.delta);
    for (int e = 0; e < p.extra.count; ++e) {
      float score = q.dot(memory.keys[e]) * p.scale, gradient = d_out.dot(memory.values[e]);
      const float slope = p.softcap.apply(score);
      float weight = weight_of(score, terms.lse);
      softmax_backward(weight, gradient, p.extra.dropout.factor_at(b, h, query, e), terms.delta);
      gradient *= slope * p.scale;
      if (g.dq) memory.keys[e].add_to(dq.at, gradient);
      q.add_to(sums.keys + (task * p.extra.count + e) * p.dim, gradient);
      d_out.add_to(sums.values + (task * p.extra.count + e) * p.value_dim, weight);
    }
    dq.store(g.dq, g.dq.offset(b, h, query));
  });
}

// The tasks that add to one row of the gradient are consecutive.
void write_total(const Tensor& gradient, const Tensor& sums) {
  if (!gradient || gradient.count() == 0) return;
  const int64_t rows = gradient.size(0), width = gradient.count() / rows;
  const bool is_direct = gradient.dtype() == DType::f32 && gradient.is_contiguous();
  const Tensor total = is_direct ? gradient : Tensor::empty(gradient.shape(), DType::f32, gradient.device());
  launch(Sum{total.view({rows, width}), sums.view({rows, sums.count() / gradient.count(), width})});
  if (!is_direct) copy(gradient, total);
}

}  // namespace

void merge_extra_keys(const AttentionForward& forward) {
  if (!forward.call.has_extra_keys()) return;
  if (forward.out.device() == Device::cpu) return merge_on_cpu(forward);
  if constexpr (kHasCuda) start_merge(forward);
}

void differentiate_extra_keys(const AttentionBackward& backward) {
  const AttentionCall& call = backward.call;
  if (!call.memory_keys && !backward.d_sinks) return;
  const Device device = call.q.device();
  int parts = cpu_parts(call);
  if constexpr (kHasCuda) parts = device == Device::cuda ? extra_key_parts(call) : parts;
  const int64_t count = call.memory_keys ? call.memory_keys.size(1) : 0;
  const auto room = [&](int64_t width) {  // The CPU adds to it.
    return (device == Device::cpu ? Tensor::zeros : Tensor::empty)({call.q.size(1), parts, width}, DType::f32,
                                                                   device);
  };
  const Tensor keys = room(count * call.q.size(3)), values = room(count * call.v.size(3)), sinks = room(1);
  const ExtraKeySums sums = {parts, keys.data<float>(), values.data<float>(), sinks.data<float>()};
  if (device == Device::cpu) {
    differentiate_on_cpu(backward, sums);
  } else if constexpr (kHasCuda) {
    start_extra_gradients(backward, sums);
  }
  write_total(backward.d_memory_keys, keys);
  write_total(backward.d_memory_values, values);
  write_total(backward.d_sinks, sinks);
}

}  // namespace heed::flash
