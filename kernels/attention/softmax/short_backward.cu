// The short tier's backward, in one kernel; see short.cuh. Each warp turns its queries' scores into their
// gradient and dq. The weights and that gradient then pass through shared memory, from where the warps
// share out dv and dk. A bias's gradient stays in registers for as long as the sequences share the bias.
#include "kernels/attention/softmax/short.cuh"
#include "kernels/sum.h"

namespace heed::flash {
namespace {

struct ShortGradients {
  PackedTokens dq, dk, dv, d_out, out;
  const float* lse;
  Strided d_lse;
  BiasGradient d_bias;

  bool is_bias_of_items;  // the bias differs from one batch item to the next
};

template <class T, int kKeys, bool kTrainsBias>
struct BackwardWalk : ShortWalk<T, kKeys> {
  using Base = ShortWalk<T, kKeys>;
  using Base::p, Base::plan, Base::at, Base::row, Base::query, Base::kChunk;
  using Tile = ShortTile<T>;
  using Square = WarpTile<T, 16, kKeys>;

  const ShortGradients& g;
  Square d_bias;

  HEED_DEVICE Tile d_out(int stage) const { return this->q(stage).from_row(plan.queries); }
  // And after them, d_lse.
  HEED_DEVICE float* lse(int stage) const { return reinterpret_cast<float*>(d_out(stage).at(plan.queries)); }
  HEED_DEVICE Tile weights() const {
    return {reinterpret_cast<T*>(this->memory() + plan.warps * ShortLayout::kOutboxBytes), kKeys + kPack};
  }
  HEED_DEVICE Tile d_scores() const { return weights().from_row(plan.queries); }

  HEED_DEVICE void fetch(int stage, int b) const {
    this->fill(d_out(stage), g.d_out, b, at.h, g.d_out.tokens);
    if (const int i = threadIdx.x; i < p.pattern.queries) {
      copy_async<4>(lse(stage) + i, g.lse + this->row_index(b, i), 1);
      if (g.d_lse)
        copy_async<4>(lse(stage) + plan.queries + i, g.d_lse.at<float>(g.d_lse.offset(0, b, at.h, i)), 1);
    }
  }

  HEED_DEVICE void differentiate_queries(int stage) {
    auto w = this->scores(stage);
    Square d;
    this->add_dots(d, d_out(stage), this->v(stage), p.value_dim);
    bool is_live[2];
    unrolled<2>([&](int i) {
      const float row_lse = lse(stage)[query(i)];
      is_live[i] = query(i) < p.pattern.queries && row_lse != -kInfinity;
      unrolled<kKeys / 4>([&](int j) { w(i, j) = weight_of(w(i, j), is_live[i] ? row_lse : kInfinity); });
    });
    // The weights leave dropout's scale to dv.
    if (p.dropout) {
      w.for_each_draw(p.dropout, [&](int, int c, uint32_t kept) {
        Fragment f = w.fragment(0, c);
        drop(f, kept);
        weights().store(row, 16 * c, f);
        unrolled<8>([&](int e) { d(e / 4, 4 * c + e % 4) *= p.dropout.factor(kept, e / 4 * 2, e % 4); });
      });
    } else {
      unrolled<kKeys / 16>([&](int c) { weights().store(row, 16 * c, w.fragment(0, c)); });
    }
    unrolled<2>([&](int i) {
      const float d_lse = is_live[i] ? lse(stage)[plan.queries + query(i)] : 0;
      const float delta = delta_of(stage, w, d, i, is_live[i]) - d_lse;
      unrolled<kKeys / 4>([&](int j) { d(i, j) = d_score_of(w(i, j), d(i, j), delta); });
    });
    if constexpr (kTrainsBias) d_bias.for_each([&](float& sum, int i, int j) { sum += d(i, j); });
    if (p.softcap) {  // Multiplying again spares every other call the registers for the slopes.
      typename Base::Rows tanh(p, at, row, 0);
      this->add_dots(tanh, this->q(stage), this->k(stage), p.dim);
      tanh.apply_softcap();
      d.for_each([&](float& value, int i, int j) { value *= Softcap::slope_at(tanh(i, j)); });
    }
    Fragment rounded[kKeys / 16];
    unrolled<kKeys / 16>([&](int c) { d_scores().store(row, 16 * c, rounded[c] = d.fragment(0, c)); });
    this->write_weighted(g.dq, rounded, this->k(stage), {p.scale, p.scale});
  }

  // rowsum(d_out · out) is the weights' mean of d_out · v, which needs no `out` and has none of its rounding.
  // Weights that do not add up to 1 show that `out` has a share from elsewhere, and it must be read.
  HEED_DEVICE float delta_of(int stage, Square& w, Square& d, int i, bool is_live) const {
    float2 sums = {};
    unrolled<kKeys / 4>([&](int j) { sums = {sums.x + w(i, j), fmaf(w(i, j), d(i, j), sums.y)}; });
    const float total = across_quad(sums.x, Plus()), mean = __fdividef(across_quad(sums.y, Plus()), total);
    const bool is_whole = fabsf(total - 1) < 0x1p-13F;
    float dot = 0;
    if (__any_sync(~0U, is_live && !is_whole)) {
#pragma unroll 1
      for (int feature = lane() % 4 * kPack; is_live && feature < p.value_dim; feature += 4 * kPack) {
        Pack out, gradient;
        load(out, reinterpret_cast<const T*>(g.out.at(g.out.index(at.b, at.h, query(i), feature / kPack))),
             p.value_dim - feature);
        unpack(gradient, *reinterpret_cast<const Stored<T>*>(d_out(stage).at(query(i), feature)));
        dot += dot_of(out, gradient);
      }
      dot = across_quad(dot, Plus());
    }
    return is_whole ? mean : dot;
  }

  // Writes xᵀ · y · factor. The warps take turns at its chunks.
  HEED_DEVICE void write_by_keys(const PackedTokens& to, Tile x, Tile y, float factor) const {
    const int height = (p.pattern.keys + 15) & ~15;
    for (int key = row, feature = 0;; key += 16 * plan.warps) {
#pragma unroll 1
      for (; key >= height; key -= height) feature += kChunk;
      if (feature >= to.dim) return;
      typename Base::Chunk sums;
#pragma unroll 2
      for (int first = 0; first < plan.queries; first += 16) {
        sums.template add_weighted<16>(
            [&](int, int) { return x.template load<Order::across, true>(first, key); }, y, first, feature);
      }
      this->write(to, sums, {factor, factor}, key, feature);
    }
  }

  // Hands the sums over as item b's, by way of the room of the weights and their gradient.
  HEED_DEVICE void flush_d_bias(int b) {
    auto* tile = reinterpret_cast<float(*)[kKeys + kPack]>(weights().first);
    __syncthreads();
    if (this->has_queries()) {
      d_bias.for_each([&](float sum, int i, int j) { tile[query(i)][Square::column(j)] = sum; });
    }
    d_bias = {};
    __syncthreads();
    TableEnds ends;
    g.d_bias.add(
        p.bias, p.pattern, {b, at.h, at.queries, at.keys}, [&](int r, int c) { return tile[r][c]; }, ends,
        threadIdx.x, blockDim.x);
    if (!g.d_bias.table_sums) return;
    ends = sum_over_warp(ends);
    if (lane() == 0) g.d_bias.add_ends(p.bias, at.h, ends);
  }
};

// Threads that a multiprocessor should hold, which caps the registers.
constexpr int resident_threads(int keys, bool trains_bias) {
  const int floats = keys / 2 * (trains_bias ? 3 : 2);
  return floats <= 24 ? 640 : floats <= 64 ? 512 : floats <= 96 ? 384 : 256;
}

template <class T, int kKeys, bool kTrainsBias>
__global__ void __launch_bounds__(resident_threads(kKeys, kTrainsBias), 1)
    short_backward_kernel(const __grid_constant__ Problem p, const __grid_constant__ ShortPlan plan,
                          const __grid_constant__ ShortGradients g) {
  if constexpr (kHasTensorCores<T>) {
    typename ShortWalk<T, kKeys>::Biases biases;
    BackwardWalk<T, kKeys, kTrainsBias> walk = {{p, plan, biases}, g};
    const auto differentiate = [&](int stage) {
      if (walk.has_queries()) walk.differentiate_queries(stage);
      __syncthreads();
      walk.write_by_keys(g.dv, walk.weights(), walk.d_out(stage), p.dropout.mask.scale);
      walk.write_by_keys(g.dk, walk.d_scores(), walk.q(stage), p.scale);
      if constexpr (kTrainsBias) {
        if (g.is_bias_of_items || (walk.at.b + plan.walkers >= plan.batch && g.d_bias))
          walk.flush_d_bias(g.is_bias_of_items ? walk.at.b : blockIdx.x / p.heads);
      }
    };
    walk.run([&](int stage, int b) { walk.fetch(stage, b); }, differentiate);
  }
}

}  // namespace

void short_backward(const AttentionBackward& given) {
  AttentionBackward backward = with_readable_inputs(given, short_reads);
  const Problem p(backward.call);
  ShortPlan plan(backward.call, /*is_backward=*/true);
  const bool has_block_sums = shares_bias_matrix(given);
  if (has_block_sums) backward.d_bias = {};
  if (!short_reads(given.out)) backward.out = aligned_copy(given.out);
  backward.dq = in_whole_packs(given.dq);
  const KeyParts of_heads(given, p.group);  // Under GQA, each query head writes its own.
  backward.dk = in_whole_packs(of_heads.parts.dk);
  backward.dv = in_whole_packs(of_heads.parts.dv);
  const BiasGradientSums bias_sums(backward);
  const BiasGradient& d_bias = bias_sums.target();
  ShortGradients g = {PackedTokens(backward.dq),
                      PackedTokens(backward.dk),
                      PackedTokens(backward.dv),
                      PackedTokens(backward.d_out),
                      PackedTokens(backward.out),
                      backward.lse.data<float>(),
                      Strided(backward.d_lse),
                      d_bias,
                      d_bias.matrix || d_bias.line.stride[0] != 0};
  if (d_bias.is_shared()) bias_sums.clear_matrix();

  with_short_shape(p, plan.keys, [&]<class T>(T, auto keys) {
    // With few keys the sums take too few registers to be worth a second kernel.
    const auto kernel = given.d_bias || given.d_relative_bias
                            ? short_backward_kernel<T, keys(), true>
                            : short_backward_kernel<T, keys(), keys() <= 32>;
    const Grid grid = plan.settle(kernel, p);
    const Shape of_blocks = {plan.walkers, p.heads, p.pattern.queries, p.pattern.keys};
    const Tensor block_sums = has_block_sums ? Tensor::empty(of_blocks, DType::f32, Device::cuda) : Tensor();
    if (block_sums) g.d_bias.matrix = Strided(block_sums);
    start("attention's gradients", kernel, grid, p, plan, g);
    if (block_sums) copy(given.d_bias, sum_to(block_sums, given.d_bias.shape()));
  });
  bias_sums.finish();
  sum_heads(given.dq, backward.dq);
  sum_heads(given.dk, backward.dk);
  sum_heads(given.dv, backward.dv);
}

}  // namespace heed::flash
