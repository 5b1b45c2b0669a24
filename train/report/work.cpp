#include "train/report/work.h"

#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include "kernels/activation.h"
#include "kernels/adamw.h"
#include "kernels/attention/lightning/scan.h"
#include "kernels/attention/neighborhood/neighborhood.h"
#include "kernels/attention/softmax/attention.h"
#include "kernels/embedding.h"
#include "kernels/fp8.h"
#include "kernels/fused/activation.h"
#include "kernels/fused/loss.h"
#include "kernels/generate.h"
#include "kernels/map.h"
#include "kernels/matmul.h"
#include "kernels/norm.h"
#include "kernels/rotary.h"
#include "kernels/softmax.h"
#include "kernels/sum.h"

namespace heed {
namespace {

// A tensor that is both read and written is listed twice. A broadcast axis counts once.
Work moving(std::initializer_list<Tensor> tensors, double flops = 0) {
  Work work = {.flops = flops};
  for (const Tensor& x : tensors) {
    int64_t bytes = x ? size_of(x.dtype()) : 0;
    for (int axis = 0; axis < x.rank(); ++axis) bytes *= x.stride(axis) == 0 ? 1 : x.size(axis);
    work.bytes += static_cast<double>(bytes);
  }
  return work;
}

Tensor only_if(bool condition, const Tensor& x) { return condition ? x : Tensor(); }
double elements(const Tensor& x) { return static_cast<double>(x.count()); }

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

// A causal window counts whole, though the first queries see less.
double keys_seen(const NeighborhoodCall& call) {
  const Shape grid(call.q.shape().begin() + 2, call.q.shape().end() - 1);
  return static_cast<double>(count_of(call.neighborhood.on(grid).window));
}

template <class Kernel>
Work attention_forward(const Kernel& k, const Tensor& bias = {}) {
  const auto& in = k.call;
  return moving({k.out, in.q, in.k, in.v, bias}, 2 * keys_seen(in) * (elements(in.q) + elements(k.out)));
}

template <class Kernel>
Work attention_backward(const Kernel& k, const Tensor& bias = {}, const Tensor& d_bias = {}) {
  const auto& in = k.call;
  return moving({k.dq, k.dk, k.dv, d_bias, k.d_out, k.out, in.q, in.k, in.v, bias},
                2 * keys_seen(in) * (3 * elements(in.q) + 2 * elements(k.out)));
}

Work of(const Matmul& k) {
  Work work = moving({k.out, only_if(k.accumulate, k.out), k.a, k.b},
                     2 * elements(k.out) * static_cast<double>(k.a.size(-1)));
  work.name = message(' ', k.a.size(-2), "×", k.a.size(-1), "×", k.b.size(-1));
  return work;
}
// Tensor cores take fp8 at twice the rate that the floor is measured at, so its arithmetic counts half.
Work of(const Fp8Matmul& k) {
  Work work = moving({k.out, only_if(k.accumulate, k.out), k.a.bytes, k.b.bytes},
                     elements(k.out) * static_cast<double>(k.a.bytes.size(1)));
  work.name = message(' ', k.out.size(0), "×", k.a.bytes.size(1), "×", k.out.size(1));
  return work;
}
Work of(const Quantize& k) { return moving({k.rows, k.columns, k.x, k.d_out}); }
Work of(const AttentionForward& k) { return attention_forward(k, k.call.bias); }
Work of(const AttentionBackward& k) { return attention_backward(k, k.call.bias, k.d_bias); }
Work of(const NeighborhoodForward& k) { return attention_forward(k); }
Work of(const NeighborhoodBackward& k) { return attention_backward(k); }
Work of(const Scans& scans) {
  Work work;
  for (const Scan& k : scans.all) {
    work.flops += 4 * elements(k.out) * static_cast<double>(k.q.size(3));
    work.bytes += moving({k.out, k.q, k.k, k.v}).bytes;
  }
  return work;
}
Work of(const Map& k) { return moving({k.out, k.a, k.b, k.c}); }
Work of(const Sum& k) { return moving({k.out, k.x}); }
Work of(const Generate& k) { return moving({k.out}); }
Work of(const Rotate& k) { return moving({k.out, k.x}); }
Work of(const Activate& k) { return moving({k.out, k.x}); }
Work of(const ActivateBackward& k) { return moving({k.dx, k.d_out, k.x}); }
Work of(const AddNorm& k) { return moving({k.sum, k.out, k.residual, k.branch}); }
Work of(const AddNormBackward& k) { return moving({k.d_residual, k.d_branch, k.d_sum, k.d_out, k.sum}); }
Work of(const Softmax& k) { return moving({k.out, k.x}); }
Work of(const SoftmaxBackward& k) { return moving({k.dx, k.d_out, k.out}); }
Work of(const CrossEntropy& k) { return moving({k.logits, only_if(k.gradient, k.logits)}); }
// The product's result reaches memory once in forward, and never in backward.
template <class Kernel>
Work fused(const Kernel& k, bool is_backward) {
  Work work = of(k.product);
  work.bytes += of(k.next).bytes - (is_backward ? 2 : 1) * moving({k.product.out}).bytes;
  return work;
}
Work of(const MatmulActivate& k) { return fused(k, false); }
Work of(const MatmulActivateBackward& k) { return fused(k, true); }
Work of(const Fp8MatmulQuantize& k) { return fused(k, static_cast<bool>(k.next.d_out)); }
Work of(const MatmulCrossEntropy& k) { return of(Matmul{k.d_logits, k.x, k.weight.transpose(0, 1)}); }
Work of(const Embed& k) { return moving({k.out, k.out}); }
Work of(const EmbedBackward& k) { return moving({k.d_out, k.d_out}); }
Work of(const AdamW& k) {
  return moving({k.master, k.master, k.first_moment, k.first_moment, k.second_moment, k.second_moment,
                 k.gradients, k.gradients, only_if(k.working.raw() != k.master.raw(), k.working)});
}

template <class... Kernels>
Work of_any(const std::type_info& kind, const void* kernel) {
  Work work;
  ((work = kind == typeid(Kernels) ? of(*static_cast<const Kernels*>(kernel)) : work), ...);
  return work;
}

}  // namespace

Work work_of(const std::type_info& kind, const void* kernel) {
  Work work =
      of_any<Matmul, MatmulActivate, MatmulActivateBackward, MatmulCrossEntropy, Fp8MatmulQuantize, Fp8Matmul,
             Quantize, AttentionForward, AttentionBackward, NeighborhoodForward, NeighborhoodBackward, Scans,
             Map, Sum, Generate, Rotate, Activate, ActivateBackward, AddNorm, AddNormBackward, Softmax,
             SoftmaxBackward, CrossEntropy, Embed, EmbedBackward, AdamW>(kind, kernel);
  const std::unique_ptr<char, void (*)(void*)> spelled(
      abi::__cxa_demangle(kind.name(), nullptr, nullptr, nullptr), std::free);
  const std::string name = spelled ? spelled.get() : kind.name();
  work.name.insert(0, name.substr(name.rfind(':') + 1));
  return work;
}

}  // namespace heed
