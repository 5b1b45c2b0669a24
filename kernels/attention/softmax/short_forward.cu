// The short tier's forward; see short.cuh.
#include "kernels/attention/softmax/short.cuh"

namespace heed::flash {
namespace {

// The bound on threads is what a multiprocessor should hold, and so caps the registers.
template <class T, int kKeys>
__global__ void __launch_bounds__(kKeys <= 32   ? 768
                                  : kKeys <= 64 ? 640
                                                : 512,
                                  1)
    short_forward_kernel(const __grid_constant__ Problem p, const __grid_constant__ ShortPlan plan,
                         const __grid_constant__ PackedTokens out, float* lse) {
  if constexpr (kHasTensorCores<T>) {
    typename ShortWalk<T, kKeys>::Biases biases;
    ShortWalk<T, kKeys> walk = {p, plan, biases};
    const auto attend = [&](int stage) {
      auto scores = walk.scores(stage);
      float factors[2];
      unrolled<2>([&](int i) {
        float largest = kLowestScore, total = 0;
        unrolled<kKeys / 4>([&](int j) { largest = fmaxf(largest, scores(i, j)); });
        largest = across_quad(largest, Larger());
        unrolled<kKeys / 4>([&](int j) { total += scores(i, j) = weight_of(scores(i, j), largest); });
        total = across_quad(total, Plus());
        factors[i] = total == 0 ? 0 : __fdividef(p.dropout.mask.scale, total);
        if (lane() % 4 == 0 && walk.query(i) < p.pattern.queries)
          lse[walk.row_index(walk.at.b, walk.query(i))] = largest + __logf(total);
      });
      Fragment weights[kKeys / 16];
      unrolled<kKeys / 16>([&](int c) { weights[c] = scores.fragment(0, c); });
      if (p.dropout)
        scores.for_each_draw(p.dropout, [&](int, int c, uint32_t kept) { drop(weights[c], kept); });
      walk.write_weighted(out, weights, walk.v(stage), {factors[0], factors[1]});
    };
    walk.run([](int, int) {}, attend);
  }
}

}  // namespace

void short_forward(const AttentionForward& given) {
  const AttentionForward forward = with_readable_inputs(given, short_reads);
  const Problem p(forward.call);
  const Tensor out = in_whole_packs(forward.out);
  ShortPlan plan(forward.call, /*is_backward=*/false);
  with_short_shape(p, plan.keys, [&]<class T>(T, auto keys) {
    const auto kernel = short_forward_kernel<T, keys()>;
    const Grid grid = plan.settle(kernel, p);
    start("attention", kernel, grid, p, plan, PackedTokens(out), forward.lse.data<float>());
  });
  if (out.raw() != forward.out.raw()) copy(forward.out, out);
}

}  // namespace heed::flash
