// What the Hopper tier's kernels share. They are persistent and warp-specialized, as in FlashAttention-3
// (Shah et al., 2024): a block stays on its multiprocessor and takes tasks from a queue. A task owns a tile
// of queries, or of keys, and walks over the tiles of the other kind that it sees. A producer thread fills
// shared memory by TMA, and each consumer warpgroup computes 64 rows by wgmma.
#pragma once

#include <optional>

#include "kernels/attention/softmax/exact_dot.cuh"
#include "kernels/gpu/hopper.cuh"

namespace heed::flash {

using namespace hopper;

inline constexpr int kKeys = 128;  // in a tile

enum class BiasKind { none, distances, dense };

// What a kernel can do besides. `general` tests at run time for a mask, dropout, a bias that TMA cannot load,
// a fixed order of dq's sums and, in forward, a softcap. Backward's softcap takes another schedule.
enum class Extras { none, dropout, general, softcap };

// Tiles in shared memory have whole panels, but the matmuls stop at the head's width.
constexpr int padded(int width) { return width > 64 ? 128 : width; }

struct Task {
  static constexpr int kEnd = -1;  // as first_row: the queue is empty

  int b, h;
  int first_row;
  Span tiles;  // of the other kind; with a mask, places in its list
  int list;
  int split;  // see splits.h
};

struct Visit {
  int tile;
  bool is_mixed;  // the mask hides a part of it
};

// The tasks, with the pattern and the bias by distance worked out ahead for each row and distance.
struct Plan {
  int* taken;     // tasks, beyond each block's first
  Span* spans;    // [items, tiles · tile_rows]: what each row sees
  Span* reaches;  // [items, tiles]: the other kind's tiles that each tile sees
  float* line;    // [H, line_length] by key - query + line_origin; then the head's slope
  int line_length, line_origin;
  int batch, heads, tiles, tile_rows;
  int splits;     // tasks that share each tile's walk
  int item_step;  // 0 if the pattern is the same for every item
  int section;    // heads whose tasks go together, the longest first, while L2 holds their tensors
  int other_rows;
  int shift;         // from a row to the column at distance 0
  int last_section;  // for kernels that ask with kEndsLonger, if not 0: the heads of the last section
  int* horizons;     // [B, heads], or null: the distance past which ALiBi leaves no weight above 0
  TileLists lists;
  bool by_keys, batch_first;
  bool masks_keys;   // the spans hold the mask, which hides only whole rows
  bool stages_bias;  // TMA loads the dense bias
  bool pairs;        // two blocks take each task, for neighbouring items; `batch` then counts the pairs
  bool in_order;  // a task may wait for earlier ones, so none is set aside for a block that has not started

  HEED_HOST_DEVICE int count() const { return batch * heads * tiles * splits; }

  template <bool kEndsLonger = false>
  HEED_DEVICE Task task(int index) const {
    if (index >= count()) return {0, 0, Task::kEnd, {0, 0}};
    Task task = whole_task<kEndsLonger>(splits == 1 ? index : index / splits);
    if (splits == 1) return task;
    task.split = index % splits;
    const int first = task.tiles.begin, size = max(task.tiles.size(), 0);
    task.tiles = {first + size * task.split / splits, first + size * (task.split + 1) / splits};
    return task;
  }

  // The head of dk and dv that a task writes.
  HEED_DEVICE int part_of(const Task& task) const { return task.h * splits + task.split; }

  template <bool kEndsLonger = false>
  HEED_DEVICE Task whole_task(int index) const {
    const int early = batch * heads - (kEndsLonger ? last_section : 0);
    int first = index / tiles / section * section, size = min(section, early - first);
    if (kEndsLonger && index / tiles >= early) first = early, size = last_section;
    const int rank = (index - first * tiles) / size, head = first + (index - first * tiles) % size;
    const int tile = by_keys ? rank : tiles - 1 - rank;
    const int item = batch_first ? head % batch : head / heads, b = pairs ? 2 * item + pair_rank() : item;
    Task task = {b, batch_first ? head / batch : head % heads, tile * tile_rows,
                 reaches[b * item_step * tiles + tile]};
    if (lists) {
      task.list = lists.index(b, task.h, tile);
      task.tiles = {0, lists.counts[task.list]};
    }
    if (horizons == nullptr) return task;
    const int horizon = horizons[b * heads + task.h], middle = task.first_row + shift;
    task.tiles =
        task.tiles & Span{(middle - horizon) / other_rows, (middle + tile_rows + horizon) / other_rows + 1};
    return task;
  }

  // `place` is one of task.tiles.
  template <bool kMayBeMasked>
  HEED_DEVICE Visit visit(const Task& task, int place) const {
    if (!kMayBeMasked || !lists) return {place, false};
    const int entry = __ldg(lists.entries_of(task.list) + place);
    return {entry & ~TileLists::kMixed, entry >= TileLists::kMixed};
  }

  HEED_DEVICE const Span* spans_of(const Task& task) const {
    return spans + int64_t{task.b * item_step * tiles} * tile_rows + task.first_row;
  }
};

// What a kernel asks of its Plan.
struct Tiling {
  bool by_keys;
  int queries, keys = kKeys;
  int splits = 1;
  bool pairs = false, in_order = false;
};

// Fills a Plan on the GPU, and owns its memory.
struct PlanStorage {
  PlanStorage(const Problem& p, const Tiling& tiling);
  Grid grid(int threads, int64_t shared_bytes) const;

  Tensor spans, line, horizons;
  std::optional<MaskTiles> mask;
  Plan plan;
};

// The heads whose tasks fill the GPU twice.
int two_waves(int tasks_of_head);
// The heads in a section, if each keeps so many bytes in L2 and has so many tasks.
int section_size(int64_t head_bytes, int tiles);

// Hands each task from the producer to the other warps.
struct TaskQueue {
  Task tasks[2];
  Ring<2, true> ring;

  HEED_DEVICE void init(int warps) { ring.init(warps); }

  template <bool kEndsLonger = false, class Body>
  HEED_DEVICE void post_each(const Plan& plan, const Body& body) {
    for (uint32_t turn = 0;; ++turn) {
      const Task task = plan.task<kEndsLonger>(plan.pairs      ? (blockIdx.x + turn * gridDim.x) / 2
                                               : plan.in_order ? atomicAdd(plan.taken, 1)
                                               : turn == 0     ? blockIdx.x
                                                               : gridDim.x + atomicAdd(plan.taken, 1));
      Barrier& posted = ring.acquire(turn);
      tasks[turn % 2] = task;
      posted.arrive();
      if (task.first_row <= Task::kEnd) return;
      if (!task.tiles.is_empty()) body(task);
    }
  }

  template <class Body>
  HEED_DEVICE void take_each(const Body& body) {
    for (uint32_t turn = 0;; ++turn) {
      ring.wait(turn);
      const Task& posted = tasks[turn % 2];
      const Task task = {uniform(posted.b),         uniform(posted.h),
                         uniform(posted.first_row), {uniform(posted.tiles.begin), uniform(posted.tiles.end)},
                         uniform(posted.list),      uniform(posted.split)};
      ring.release(turn);
      if (task.first_row <= Task::kEnd) return;
      body(task);
    }
  }
};

static __device__ uint4 zero_rows[kKeys * 128 / sizeof(uint4)];

// Loads tiles of keys or values for the producer. What lies past a key length may never have been written,
// and 0 · NaN is NaN, so zeros are copied over those rows once they have arrived.
struct KeyLoader {
  Barrier arrived;
  uint32_t turn;

  HEED_DEVICE void init() { arrived.init(1), turn = 0; }

  // Arrives at `done` once, for all the tiles, and for `other_bytes` that the caller loads.
  template <class KeyTile>
  HEED_DEVICE void load(const Pattern& pattern, int b, int h, int first, Barrier& done, int other_bytes,
                        KeyTile& tile, const TileMap& map, KeyTile* second = nullptr,
                        const TileMap* second_map = nullptr) {
    const int count = pattern.key_count(b), live = max(count - first, 0), tiles = second != nullptr ? 2 : 1;
    const bool is_whole = live >= kKeys || count == pattern.keys;
    Barrier& loaded = is_whole ? done : arrived;
    loaded.expect(tiles * sizeof(KeyTile) + (is_whole ? other_bytes : 0));
    tile.fill(map, b, h, first, 0, loaded);
    if (second != nullptr) second->fill(*second_map, b, h, first, 0, loaded);
    if (is_whole) return;
    arrived.wait(turn++);
    constexpr int kPanels = sizeof(KeyTile) / KeyTile::kPanelBytes;
    const int bytes = (kKeys - live) * KeyTile::kRowBytes;
    done.expect(tiles * kPanels * bytes + other_bytes);
#pragma unroll 1
    for (int i = 0; i < tiles * kPanels; ++i)
      load_bytes((i < kPanels ? &tile : second)->bytes + (i % kPanels + 1) * KeyTile::kPanelBytes - bytes,
                 zero_rows, bytes, done);
  }
};

// Writes a warp's rows, times `factor`. Four lanes trade words, so that each has 16 bytes in a run.
template <class T, int kWidth>
HEED_DEVICE void write_rows(const Strided& to, int b, int h, Span rows, int dim, WarpTile<T, 16, kWidth>& x,
                            float factor = 1) {
  constexpr int kRuns = (kWidth + 31) / 32;
  uint32_t words[2 * kRuns][4];
  unrolled<8 * kRuns>([&](int e) {
    const int i = e / 4 / kRuns, j = e % (4 * kRuns) * 2;
    words[e / 4][e % 4] = j >= x.kOwnColumns ? 0 : pack_pair<T>(x(i, j) * factor, x(i, j + 1) * factor);
  });
  // All runs trade before any is stored, as a shuffle takes long beside the matmuls.
  unrolled<4>([&](int trade) {
    const int bit = 1 + trade / 2, low = trade % 2 * (3 - bit);
    const bool is_high = (lane() & bit) != 0;
    unrolled<2 * kRuns>([&](int run) {
      uint32_t(&w)[4] = words[run];
      const uint32_t got = __shfl_xor_sync(~0U, is_high ? w[low] : w[low + bit], bit);
      w[low] = is_high ? got : w[low];
      w[low + bit] = is_high ? w[low + bit] : got;
    });
  });
  unrolled<2>([&](int i) {
    const int row = rows.begin + x.row(i), feature = lane() % 4 * kPack;
    T* const address = to.at<T>(to.offset(b, h, row) + feature);
    unrolled<kRuns>([&](int run) {
      const uint32_t(&w)[4] = words[i * kRuns + run];
      if (row < rows.end && 32 * run + feature < dim)
        __stwb(reinterpret_cast<uint4*>(address + 32 * run), {w[0], w[1], w[2], w[3]});
    });
  });
}

// A lane's four floats in the j-th eight columns of a warp's 16 rows. dq's fp32 sums are laid out in these.
template <class Tile>
HEED_DEVICE float4 four_of(const Tile& x, int j) {
  const auto& [a, b, c, d] = x.block[0][j];
  return {a, b, c, d};
}

template <class Tile>
HEED_DEVICE void set_four(Tile& x, int j, const float4 four) {
  auto& [a, b, c, d] = x.block[0][j];
  a = four.x, b = four.y, c = four.z, d = four.w;
}

// What backward needs of a tile of queries, as a lane reads it: a float4 has its share of 16 columns.
template <int kQueries>
struct TileTerms {
  using Terms = float4[kQueries / 16][4];
  Terms offsets;  // lse times -log2(e)
  Terms deltas;

  HEED_DEVICE void set(int query, RowTerms terms) {
    const int place = 4 * WeightDropout::patch_of(query) + WeightDropout::slot_of(query);
    reinterpret_cast<float*>(offsets)[place] = __fmul_rd(terms.lse, -kLog2E);
    reinterpret_cast<float*>(deltas)[place] = terms.delta;
  }

  // This lane's terms for the columns from `first` on.
  template <int kCount>
  HEED_DEVICE static void read(float (&to)[kCount], const Terms& from, int first = 0) {
    unrolled<kCount / 4>([&](int c) {
      const float4 four = from[first / 16 + c][lane() % 4];
      to[4 * c] = four.x, to[4 * c + 1] = four.y, to[4 * c + 2] = four.z, to[4 * c + 3] = four.w;
    });
  }
};

// A block of kThreads writes the terms of the index-th tile of queries, of which a head has `tiles`, and
// returns where it lies. If a kernel leaves a factor out of d_weight, delta must lose it too.
template <class T, int kWidth, int kQueries>
HEED_DEVICE TilePlace write_terms(TileTerms<kQueries>* to, unsigned index, unsigned tiles, const Problem& p,
                                  const Gradients& g, float d_weight_scale) {
  constexpr int kLanes = kWidth / kPack, kRows = kThreads / kLanes, kPasses = kQueries / kRows;
  const unsigned head = index / tiles;
  const int b = head / p.heads, h = head % p.heads, first = index % tiles * kQueries;
  const int feature = threadIdx.x % kLanes * kPack, count = min(kQueries, p.pattern.queries - first);
  const auto row_of = [&](int pass) { return pass * kRows + static_cast<int>(threadIdx.x) / kLanes; };
  uint4 out[kPasses] = {}, d_out[kPasses] = {};
  unrolled<kPasses>([&](int i) {
    if (row_of(i) >= count || feature >= p.value_dim) return;
    const auto at = [&](const Strided& x) {
      return reinterpret_cast<const uint4*>(x.at<T>(x.offset(b, h, first + row_of(i)) + feature));
    };
    out[i] = __ldcs(at(g.out)), d_out[i] = *at(g.d_out);
  });
  // Each of a row's first lanes finishes one pass.
  const int own_pass = threadIdx.x % kLanes, row = row_of(own_pass);
  RowTerms terms = own_pass < kPasses && row < count ? row_terms(p, g, b, h, first + row, 0) : RowTerms{};
  unrolled<kPasses>([&](int i) {
    Pack x, y;
    unpack(x, reinterpret_cast<const Stored<T>&>(out[i]));
    unpack(y, reinterpret_cast<const Stored<T>&>(d_out[i]));
    float dot = dot_of(x, y);
    for (int lanes = kLanes / 2; lanes > 0; lanes /= 2) dot += exchange(dot, lanes);
    if (i == own_pass && terms.lse != kInfinity) terms.delta += dot;
  });
  terms.delta /= d_weight_scale;
  if (own_pass < kPasses) to[index].set(row, terms);
  return {b, h, {first, first + count}};
}

// The state that every draw reads, nearer than in L1, which is small here.
struct SharedDropout {
  int64_t state[3];

  // Before a barrier of the block.
  HEED_DEVICE void init(const Problem& p) {
    if (threadIdx.x < 3) state[threadIdx.x] = p.dropout.mask.state[threadIdx.x];
  }
  HEED_DEVICE WeightDropout of(const Problem& p) const {
    WeightDropout dropout = p.dropout;
    dropout.mask.state = state;
    return dropout;
  }
};

// Brings a task's pattern and bias to one warp's Scores, whose rows are keys if kByKeys.
template <BiasKind kBias, bool kByKeys, bool kIsGeneral = false>
struct Scorer {
  static constexpr int kSign = kByKeys ? -1 : 1;  // of a step along a row, in distance

  const Plan& plan;
  const Span* spans;  // of the task's rows
  int row;            // the warp's first, in the sequence
  Span own[2];        // what this lane's rows see
  const float* line;
  float corner, slope;

  HEED_DEVICE Scorer(const Plan& tasks, const Task& task, int warp_row)
      : plan(tasks),
        spans(plan.spans_of(task)),
        row(task.first_row + warp_row),
        own{spans[warp_row + lane() / 4], spans[warp_row + lane() / 4 + 8]} {
    if (kByKeys) own[0] = own[1] = own[0] & own[1];  // Backward has registers only for what both see.
  }

  // Call it before waiting for the matmul, so that its loads have time.
  HEED_DEVICE void move_to(int h, int column) {
    if constexpr (kBias == BiasKind::distances) {
      const float* head = plan.line + int64_t{h} * plan.line_length;
      line = head + (plan.line_origin + kSign * (column + lane() % 4 * 2 - row - lane() / 4));
      asm volatile("ld.global.nc.f32 %0, [%1];" : "=f"(corner) : "l"(line));
      asm volatile("ld.global.nc.f32 %0, [%1];" : "=f"(slope) : "l"(head + plan.line_length - 1));
    }
  }

  template <class Tile, class Dense>
  HEED_DEVICE void finish(Tile& scores, const Dense& dense) const {
    if constexpr (kBias == BiasKind::dense) {
      if (!kIsGeneral || plan.stages_bias) {
        scores.add_staged(dense);
      } else {
        add_from_memory(scores);
      }
    }
    if constexpr (kBias == BiasKind::distances) add_distances(scores);
    scores.unit *= kLog2E;
    if (__all_sync(~0U, own[0].holds(scores.columns()) && own[1].holds(scores.columns()))) return;
    kByKeys ? scores.hide(spans) : scores.hide_outside([&](int i) { return i == 0 ? own[0] : own[1]; });
  }

 private:
  // A bias of any dtype and strides. Past its end, the last element repeats.
  template <class T, int kColumns>
  HEED_DEVICE void add_from_memory(Scores<T, 16, kColumns, kByKeys>& scores) const {
    const Problem& p = scores.p;
    const Strided& x = p.bias.dense;
    const int rows = kByKeys ? p.pattern.keys : p.pattern.queries,
              columns = kByKeys ? p.pattern.queries : p.pattern.keys;
    const int first = min(scores.columns().begin + scores.column(0), columns - 1), last = columns - 1 - first;
    const auto add = [&]<class Element>(Element) {
      const auto step = static_cast<int>(x.stride[kByKeys ? 2 : 3] * sizeof(Element));
      const char* start[2];
      unrolled<2>([&](int i) {
        const int own_row = min(row + scores.row(i), rows - 1);
        start[i] = reinterpret_cast<const char*>(x.at<Element>(
            x.offset(scores.at.b, scores.at.h, kByKeys ? first : own_row, kByKeys ? own_row : first)));
      });
      scores.add([&](int i, int j) {
        const Element* from;  // The compiler would take four instructions for this.
        asm("mad.wide.s32 %0, %1, %2, %3;"
            : "=l"(from)
            : "r"(min(j / 2 * 8 + j % 2, last)), "r"(step), "l"(start[i]));
        __builtin_assume(__isGlobal(from));
        return static_cast<float>(*from);
      });
    };
    x.dtype == DType::f32 ? add(0.0F) : add(T());
  }

  template <class Tile>
  HEED_DEVICE void add_distances(Tile& scores) const {
    const Problem& p = scores.p;
    const auto steps = [](int i, int j) { return (j / 2 - i) * 8 + j % 2; };
    const int ahead = scores.columns().begin - row - kSign * p.pattern.position(0);
    const bool is_after = ahead - 15 >= p.bias.radius;
    if (!is_after && ahead + scores.columns().size() - 1 > -p.bias.radius) {
      scores.add([&](int i, int j) { return __ldg(line + kSign * steps(i, j)); });
    } else if (p.bias.slopes) {  // Beyond the table's radius, the bias is a straight line.
      const float rise = is_after ? -slope : slope;
      scores.add([&](int i, int j) { return corner + rise * static_cast<float>(steps(i, j)); });
    } else {
      scores.shift = corner * kLog2E;
    }
  }
};

// The block's shared memory as a Block. The shuffle keeps the compiler from deriving its address again and
// again.
template <class Block>
HEED_DEVICE Block& shared_block() {
  static_assert(sizeof(Block) <= kHopperSharedBytes);
  extern __shared__ __align__(1024) char memory[];
  return *static_cast<Block*>(__cvta_shared_to_generic(uniform(shared_address(memory))));
}

// Takes the place of write_terms' delta where key_lengths leaves too few keys for a 16-bit output.
template <int kQueries>
__global__ void exact_terms_kernel(const __grid_constant__ Problem p, const __grid_constant__ Gradients g,
                                   TileTerms<kQueries>* to, int tiles, float d_weight_scale) {
  const int b = blockIdx.x / p.heads, h = blockIdx.x % p.heads;
  if (p.pattern.key_count(b) > kFewKeys) return;
  for (int first = blockIdx.y * blockDim.y; first < p.pattern.queries; first += gridDim.y * blockDim.y) {
    const int query = first + threadIdx.y;
    const float dot = exact_dot(p, g, b, h, min(query, p.pattern.queries - 1));
    if (threadIdx.x != 0 || query >= p.pattern.queries) continue;
    RowTerms terms = row_terms(p, g, b, h, query, dot);
    terms.delta /= d_weight_scale;
    to[int64_t{blockIdx.x} * tiles + query / kQueries].set(query % kQueries, terms);
  }
}

template <int kQueries>
void mend_terms(const Problem& p, const Gradients& g, TileTerms<kQueries>* terms, int tiles,
                float d_weight_scale) {
  if (!p.pattern.key_lengths) return;
  const unsigned heads = block_count(p.batch * p.heads);  // whose blocks nearly all leave at once
  start("attention's row terms", exact_terms_kernel<kQueries>,
        {{heads, std::clamp(4096 / heads, 1U, 32U)}, exact_block(p)}, p, g, terms, tiles, d_weight_scale);
}

void ordered_backward(const AttentionBackward& backward, const Problem& p, const Gradients& g, int splits);

// Calls body.operator()<T, kWidth, kBias, kExtras>() with the call's dtype, padded head size and kind of
// bias. Only plain calls have kernels for the widths 80 and 96.
template <class Body>
void with_variant(const Problem& p, bool is_general, const Body& body) {
  const auto with_bias = [&]<class T, int kWidth, Extras kExtras>() {
    if (p.bias.dense) return body.template operator()<T, kWidth, BiasKind::dense, kExtras>();
    if (p.bias.has_distances()) return body.template operator()<T, kWidth, BiasKind::distances, kExtras>();
    body.template operator()<T, kWidth, BiasKind::none, kExtras>();
  };
  const auto with_extras = [&]<class T, int kWidth>() {
    if (is_general) return with_bias.template operator()<T, kWidth, Extras::general>();
    with_bias.template operator()<T, kWidth, Extras::none>();
  };
  const auto with_width = [&]<class T>(T) {
    const int dim = std::max(p.dim, p.value_dim);
    const bool is_plain = !is_general && !p.bias.dense && !p.bias.has_distances();
    if (dim <= 32) return with_extras.template operator()<T, 32>();
    if (dim <= 64) return with_extras.template operator()<T, 64>();
    if (dim <= 80 && is_plain) return body.template operator()<T, 80, BiasKind::none, Extras::none>();
    if (dim <= 96 && is_plain) return body.template operator()<T, 96, BiasKind::none, Extras::none>();
    with_extras.template operator()<T, 128>();
  };
  p.q.dtype == DType::f16 ? with_width(Float16{}) : with_width(BFloat16{});
}

}  // namespace heed::flash
