// Many sequences of at most 128 tokens. A block is as small as one sequence, with a warp for each 16 queries,
// and stays on one head while it walks along the batch, so that it reads a shared bias once. A warp holds
// whole rows of scores, so no softmax is online. The results are made 32 features at a time, so registers
// and code do not depend on the head size.
#pragma once

#include "kernels/attention/softmax/short.h"
#include "kernels/attention/softmax/tiles.cuh"

namespace heed::flash {

// A [B, H, tokens, dim] that short_reads(). With so little work to a sequence, addresses in 64 bits would
// take a fifth of the instructions.
struct PackedTokens {
  uint4* data = nullptr;
  int item = 0, head = 0, token = 0;  // strides, in packs
  int tokens = 0, dim = 0;            // 0 for an undefined tensor, so that no loop visits it

  explicit PackedTokens(const Tensor& x) {
    if (!x) return;
    const Strided strided(x);
    const auto packs = [&](int axis) { return static_cast<int>(strided.stride[axis] / kPack); };
    data = static_cast<uint4*>(x.raw());
    item = packs(0), head = packs(1), token = packs(2);
    tokens = static_cast<int>(x.size(2)), dim = static_cast<int>(x.size(3));
  }

  // Unsigned, as it may wrap for a row that does not exist.
  HEED_DEVICE unsigned index(unsigned b, unsigned h, unsigned row, unsigned pack) const {
    return b * item + h * head + row * token + pack;
  }
  HEED_DEVICE uint4* at(unsigned index) const { return data + static_cast<int>(index); }
};

// A tile in shared memory whose width only the run knows. Its loads are SharedTile's.
template <class T>
struct ShortTile {
  T* first;
  int pitch;

  HEED_DEVICE T* at(int row, int column = 0) const { return first + (row * pitch + column); }
  HEED_DEVICE ShortTile from_row(int row) const { return {at(row), pitch}; }

  template <Order kOrder, bool kTransposed = false>
  HEED_DEVICE Fragment load(int row, int column) const {
    return ldmatrix<kTransposed>(lane_address<kOrder>(row, column));
  }

  HEED_DEVICE void store(int row, int column, const Fragment& f) const {
    if constexpr (kArch >= 90) return stmatrix(lane_address<Order::down>(row, column), f);
    unrolled<4>([&](int i) {
      T* pair = at(row + lane() / 4 + i % 2 * 8, column + lane() % 4 * 2 + i / 2 * 8);
      *reinterpret_cast<uint32_t*>(pair) = f.quarter[i];
    });
  }

 private:
  template <Order kOrder>
  HEED_DEVICE uint32_t lane_address(int row, int column) const {
    const int second = lane() & 8, third = lane() / 16 * 8;
    const T* own = kOrder == Order::down ? at(lane() % 8 + second, third) : at(lane() % 8 + third, second);
    return shared_address(own) + (row * pitch + column) * 2;
  }
};

struct ShortPlan : ShortLayout {
  ShortPlan(const AttentionCall& call, bool is_backward)
      : ShortLayout(call, is_backward),
        q(call.q),
        k(call.k),
        v(call.v),
        batch(static_cast<int>(call.q.size(0))),
        copy_shift(std::bit_width(static_cast<unsigned>(head_size(call) - 1) / kPack)),
        copy_rows(32 * warps >> copy_shift) {}

  PackedTokens q, k, v;
  int batch;
  int copy_shift, copy_rows;  // 2^copy_shift threads copy a token, so a block copies so many at a time

  int stages = 1;   // with two, the next sequence arrives during this one
  int walkers = 1;  // blocks that take turns at a head's batch items

  // Fills the GPU with blocks of the kernel.
  template <class Kernel>
  Grid settle(Kernel* kernel, const Problem& p) {
    const GpuInfo gpu = gpu_info();
    const auto resident = [&](int count) {
      int blocks = 0;
      if (bytes(count) > gpu.shared_memory) return blocks;
      allow_shared_memory(reinterpret_cast<const void*>(kernel), bytes(count), "attention");
      check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, 32 * warps, bytes(count)),
                 "attention");
      return blocks;
    };
    const int single = resident(1), doubled = resident(2);
    stages = 4 * doubled >= 3 * single ? 2 : 1;
    // Every head has as many blocks. If that leaves a tenth of the GPU idle, they come in several waves.
    const int64_t wave = int64_t{stages == 2 ? doubled : single} * gpu.multiprocessors;
    int64_t room = wave;
    while (room % p.heads > room / 10 && room < 4 * wave) room += wave;
    walkers = static_cast<int>(std::clamp<int64_t>(room / p.heads, 1, p.batch));
    return {block_count(int64_t{walkers} * p.heads), 32U * warps, bytes(stages)};
  }
};

// Calls body(T, the padded count of keys).
template <class Body>
void with_short_shape(const Problem& p, int keys, const Body& body) {
  const auto among = [&]<int... kKeys>(std::integer_sequence<int, kKeys...>, auto zero) {
    ((keys == kKeys ? body(zero, std::integral_constant<int, kKeys>()) : void()), ...);
  };
  constexpr std::integer_sequence<int, 16, 32, 64, 96, 128> kSizes;
  p.q.dtype == DType::f16 ? among(kSizes, Float16()) : among(kSizes, BFloat16());
}

template <class Combine>
HEED_DEVICE float across_quad(float value, Combine combine) {
  value = combine(value, exchange(value, 1));
  return combine(value, exchange(value, 2));
}

// What forward and backward share: the walk, the scores, and the way out of a result.
template <class T, int kKeys>
struct ShortWalk {
  static constexpr int kChunk = ShortLayout::kChunk;
  using Tile = ShortTile<T>;
  using Rows = Scores<T, 16, kKeys, false>;
  using Chunk = WarpTile<T, 16, kChunk>;
  // The sum of the biases, as this lane's part of the scores. It lives in local memory.
  using Biases = float4[kKeys / 8];

  const Problem& p;
  const ShortPlan& plan;
  Biases& biases;
  int row = 16 * warp();
  TilePlace at = {blockIdx.x / p.heads,
                  static_cast<int>(blockIdx.x % p.heads),
                  {0, p.pattern.queries},
                  {0, p.pattern.keys}};
  int key_head = at.h / p.group;
  Span spans[2];
  typename Rows::MaskBits mask;

  HEED_DEVICE static char* memory() {
    extern __shared__ uint4 shared[];
    return reinterpret_cast<char*>(shared);
  }
  HEED_DEVICE Tile k(int stage) const {
    return {reinterpret_cast<T*>(memory() + plan.fixed_bytes + stage * plan.stage_bytes), plan.pitch};
  }
  HEED_DEVICE Tile v(int stage) const { return k(stage).from_row(kKeys); }
  HEED_DEVICE Tile q(int stage) const { return k(stage).from_row(2 * kKeys); }

  HEED_DEVICE int query(int i) const { return row + Rows::row(i); }
  HEED_DEVICE bool has_queries() const { return row < p.pattern.queries; }
  HEED_DEVICE bool has_biases() const { return p.bias.dense || p.bias.has_distances(); }

  // Starts to copy a sequence, as zeros from token `live` on. The padding around it is left as it is.
  HEED_DEVICE void fill(Tile tile, const PackedTokens& x, int b, int h, int live) const {
    const int pack = threadIdx.x & ((1 << plan.copy_shift) - 1), count = min(x.dim - pack * kPack, kPack);
    int token = threadIdx.x >> plan.copy_shift;
    unsigned from = x.index(b, h, token, pack);
    T* to = tile.at(token, pack * kPack);
#pragma unroll 1
    for (; count > 0 && token < x.tokens; token += plan.copy_rows) {
      copy_async<16>(to, reinterpret_cast<const T*>(x.at(from)), token < live ? count : 0);
      to += plan.copy_rows * plan.pitch;
      from += plan.copy_rows * static_cast<unsigned>(x.token);
    }
  }

  HEED_DEVICE int row_index(int b, int query) const {
    return (b * p.heads + at.h) * p.pattern.queries + query;
  }

  // Calls visit(stage) on each of the block's sequences. fetch_more(stage, b) adds to the copies of q, k and
  // v.
  template <class Fetch, class Visit>
  HEED_DEVICE void run(const Fetch& fetch_more, const Visit& visit) {
    const auto fetch = [&](int stage, int b) {
      if (b >= plan.batch) return;
      fill(q(stage), plan.q, b, at.h, plan.q.tokens);
      fetch_more(stage, b);
      const int live = p.pattern.key_count(b);
      fill(k(stage), plan.k, b, key_head, live);
      fill(v(stage), plan.v, b, key_head, live);
    };
    for (int i = threadIdx.x; i < plan.stages * plan.stage_bytes / 16; i += blockDim.x)
      reinterpret_cast<uint4*>(k(0).first)[i] = {};
    const int first = at.b;
    // With two stages, the first turn only fetches.
    const int lead = (plan.stages - 1) * plan.walkers;
    for (int b = first - lead, stage = 0; b < plan.batch; b += plan.walkers, stage ^= plan.stages - 1) {
      await_copies();
      fetch(stage ^ (plan.stages - 1), b + lead);
      if (b < first) continue;
      at.b = b;
      if (has_queries()) read_terms(b == first);
      if (plan.stages == 1) await_copies();
      visit(stage);
    }
  }

  // Reads what hides and biases the scores, unless the last sequence had the same.
  HEED_DEVICE void read_terms(bool is_first) {
    if (is_first || p.pattern.key_lengths || p.pattern.documents) {
#pragma unroll 1
      for (int i = 0; i < 2; ++i) {
        spans[0] = spans[1];
        spans[1] = p.pattern.keys_of(at.b, min(query(i), p.pattern.queries - 1));
      }
    }
    if (p.bias.mask && (is_first || p.bias.mask.stride[0] != 0)) mask = Rows(p, at, row, 0).read_mask();
    if (!has_biases() || !(is_first || p.bias.dense.stride[0] != 0)) return;
    if (p.bias.dense) p.bias.dense.dtype == DType::f32 ? read_dense<float>() : read_dense<T>();
    if (!p.bias.has_distances()) return;
#pragma unroll 1
    for (int e = 0; e < kKeys / 2; ++e) {
      float& bias = reinterpret_cast<float*>(biases)[e];
      const int distance = Rows::column(e / 4 * 2 + e % 2) - p.pattern.position(query(e / 2 % 2));
      bias = (p.bias.dense ? bias : 0) + p.bias.of_distance(at.h, distance);
    }
  }

  template <class Element>
  HEED_DEVICE void read_dense() {
    constexpr int kTogether = std::min(kKeys / 8, 4);
    const Strided& x = p.bias.dense;
    const auto load = [&](int i, int j) {
      const Element* from = x.at<Element>(x.offset(at.b, at.h, min(query(i), p.pattern.queries - 1)));
      return static_cast<float>(from[min(Rows::column(j), p.pattern.keys - 1) * x.stride[3]]);
    };
#pragma unroll 1
    for (int c = 0; c < kKeys / 8; c += kTogether) {
      float4 loaded[kTogether];
      unrolled<kTogether>([&](int e) {
        const int j = 2 * (c + e);
        loaded[e] = {load(0, j), load(0, j + 1), load(1, j), load(1, j + 1)};
      });
      unrolled<kTogether>([&](int e) { biases[c + e] = loaded[e]; });
    }
  }

  // Adds the dot products of this warp's rows of x with all of y's.
  HEED_DEVICE void add_dots(WarpTile<T, 16, kKeys>& to, Tile x, Tile y, int dim) const {
#pragma unroll 1
    for (int feature = 0; feature < dim; feature += 16) {
      to.template add_matmul<16>([&](int, int) { return x.template load<Order::down>(row, feature); },
                                 [&](int c, int) { return y.template load<Order::across>(16 * c, feature); });
    }
  }

  // With every bias and mask applied, and a unit of 1.
  HEED_DEVICE Rows scores(int stage) const {
    Rows x(p, at, row, 0);
    add_dots(x, q(stage), k(stage), p.dim);
    if (p.softcap) x.apply_softcap();
    if (has_biases()) {
      x.add([&](int i, int j) { return (&biases[j / 2].x)[2 * i + j % 2]; });
    } else {
      x.for_each([&](float& value, int, int) { value *= x.unit; });
    }
    x.hide_outside([&](int i) { return spans[i]; });
    if (p.bias.mask) x.hide_masked(mask);
    return x;
  }

  // Writes weights · y to this warp's rows of `to`, with its two rows in a lane times `factors`.
  HEED_DEVICE void write_weighted(const PackedTokens& to, const Fragment (&weights)[kKeys / 16], Tile y,
                                  float2 factors) const {
#pragma unroll 1
    for (int feature = 0; feature < to.dim; feature += kChunk) {
      Chunk sums;
      sums.template add_weighted<kKeys>([&](int, int step) { return weights[step]; }, y, 0, feature);
      write(to, sums, factors, row, feature);
    }
  }

  // The chunk's corner is (token, feature).
  HEED_DEVICE void write(const PackedTokens& to, Chunk& sums, float2 factors, int token, int feature) const {
    const Tile outbox = Tile{reinterpret_cast<T*>(memory()), kChunk + kPack}.from_row(row);
    sums.for_each([&](float& value, int i, int) { value *= i == 0 ? factors.x : factors.y; });
    __syncwarp();
    unrolled<kChunk / 16>([&](int c) { outbox.store(0, 16 * c, sums.fragment(0, c)); });
    __syncwarp();
    const unsigned column = lane() % 4 * kPack;
    unrolled<2>([&](int i) {
      const uint4 pack = *reinterpret_cast<const uint4*>(outbox.at(Chunk::row(i), column));
      uint4* address = to.at(to.index(at.b, at.h, token + Chunk::row(i), (feature + column) / kPack));
      if (token + Chunk::row(i) < to.tokens && feature + column < to.dim) *address = pack;
    });
  }
};

// The kernels write whole packs. This is x if it is made of those, and otherwise room for a copy that is.
inline Tensor in_whole_packs(const Tensor& x) {
  if (!x || (short_reads(x) && x.size(3) % kPack == 0)) return x;
  return Tensor::empty(with_width(x.shape(), round_up(x.size(3), kPack)), x.dtype(), x.device())
      .slice(3, 0, x.size(3));
}

}  // namespace heed::flash
