// Flash attention on the CPU. A tile of queries lies along the vector lanes, so k and v are read where they
// are, one element at a time.
#include "kernels/cpu.h"

#include "kernels/attention/cpu_tile.h"
#include "kernels/attention/softmax/extra_keys.h"
#include "kernels/attention/softmax/problem.h"
#include "kernels/attention/softmax/tiers.h"
#include "kernels/map.h"

namespace heed {

using namespace flash;

namespace {

constexpr int kLanes = 32;  // queries in a tile
constexpr int kKeys = 64;   // keys in a tile

using Scores = LaneTile<kKeys, kLanes>;
using Features = LaneTile<kLargestHead, kLanes>;

int padded(int dim) { return static_cast<int>(round_up(dim, TileMatmul::kColumnMultiple)); }

// Up to kLanes queries of one head, and the steps that forward and backward share.
struct QueryTile {
  const Problem& p;
  int64_t b;
  int h;
  Span queries;
  int begin[kLanes] = {};  // of each lane's keys
  int end[kLanes] = {};
  Reach reach;
  Features q;  // times the scale

  QueryTile(const Problem& problem, int64_t item, int head, int first)
      : p(problem),
        b(item),
        h(head),
        queries{first, std::min(first + kLanes, p.pattern.queries)},
        reach(p.pattern.reach_of(b, queries)) {
    for (int i = 0; i < queries.size(); ++i) {
      const Span keys = p.pattern.keys_of(b, first + i);
      begin[i] = keys.begin;
      end[i] = keys.end;
    }
    load(q, p.q, p.dim, p.scale);
  }

  float* row(const Strided& x, int lane) const { return x.at<float>(x.offset(b, h, queries.begin + lane)); }
  const float* key_row(const Strided& x, int key) const { return x.at<float>(x.offset(b, h / p.group, key)); }

  void load(Features& to, const Strided& x, int dim, float factor) const {
    if (queries.size() < kLanes) to.zero(dim);
    for (int i = 0; i < queries.size(); ++i) {
      const float* from = row(x, i);
      for (int d = 0; d < dim; ++d) to[d][i] = from[d * x.stride[3]] * factor;
    }
  }

  void store(const Strided& x, int lane, const Features& from, int dim, float factor) const {
    float* to = row(x, lane);
    for (int d = 0; d < dim; ++d) to[d * x.stride[3]] = from[d][lane] * factor;
  }

  // Calls visit(keys) for the tiles of `wanted` in which some key is seen.
  template <class Visit>
  void for_key_tiles(Span wanted, const Visit& visit) const {
    const Span seen = reach.some & wanted;
    if (seen.is_empty()) return;
    for (int key = WeightDropout::tile_start(seen.begin); key < seen.end; key += kKeys)
      visit(Span{key, std::min(key + kKeys, seen.end)});
  }

  // out[key] = x[key] · features, for x = k or v.
  void dot(Scores& out, const Strided& x, Span keys, const Features& features, int dim) const {
    multiply({out[0], kLanes, key_row(x, keys.begin), x.stride[2], x.stride[3], features[0], kLanes,
              keys.size(), kLanes, dim, false});
  }

  // out += Σ weights[key] · x[key].
  void gather(Features& out, const Strided& x, Span keys, const Scores& weights, int dim) const {
    multiply({out[0], kLanes, key_row(x, keys.begin), x.stride[3], x.stride[2], weights[0], kLanes, dim,
              kLanes, keys.size(), true});
  }

  // `slopes` is left as it is without a softcap.
  void score(Scores& scores, Scores& slopes, Span keys) const {
    dot(scores, p.k, keys, q, p.dim);
    const Softcap softcap = p.softcap;  // a copy, which no store can change
    for (int j = 0; softcap && j < keys.size(); ++j)
      for_lanes<kLanes>([&](int i) { slopes[j][i] = softcap.apply(scores[j][i]); });
    if (p.bias.has_distances()) {
      float falling[kKeys + kLanes];
      const int farthest = keys.end - 1 - p.pattern.position(queries.begin);
      for (int i = 0; i < keys.size() + kLanes; ++i) falling[i] = p.bias.of_distance(h, farthest - i);
      for (int j = 0; j < keys.size(); ++j) {
        for (int i = 0; i < kLanes; ++i) scores[j][i] += falling[keys.size() - 1 - j + i];
      }
    }
    if (p.bias.has_pairs()) {
      const Bias bias = p.bias;  // a copy, which no store can change
      for (int i = 0; i < queries.size(); ++i) {
        for (int j = 0; j < keys.size(); ++j)
          scores[j][i] += bias.of_pair(b, h, queries.begin + i, keys.begin + j);
      }
    }
    if (reach.all.holds(keys)) return;
    for (int j = 0, key = keys.begin; key < keys.end; ++j, ++key) {
#pragma omp simd
      for (int i = 0; i < kLanes; ++i)
        scores[j][i] = ((begin[i] <= key) & (key < end[i])) != 0 ? scores[j][i] : -kInfinity;
    }
  }

  void draw_dropout(Scores& factors, Span keys) const {
    for (int patch = 0; patch < round_up(keys.size(), 16) / 4; ++patch) {
      uint32_t kept[kLanes / 4];
#pragma omp simd
      for (int i = 0; i < kLanes / 4; ++i)
        kept[i] = p.dropout.kept(b, h, queries.begin / 4 + i, keys.begin / 4 + patch);
      uint32_t of_lane[kLanes];
      for (int i = 0; i < kLanes; ++i)
        of_lane[i] = kept[WeightDropout::patch_of(i)] >> WeightDropout::slot_of(i);
      for (int slot = 0; slot < 4; ++slot) {
        float* to = factors[WeightDropout::index_of(patch, slot)];
#pragma omp simd
        for (int i = 0; i < kLanes; ++i) to[i] = p.dropout.factor(of_lane[i], 0, slot);
      }
    }
  }
};

void forward_tile(const QueryTile& tile, const Strided& out, float* lse) {
  const Problem& p = tile.p;
  Features sum;
  sum.zero(p.value_dim);
  LaneSoftmax<kLanes> softmax;
  tile.for_key_tiles({0, p.pattern.keys}, [&](Span keys) {
    Scores scores, slopes;
    tile.score(scores, slopes, keys);
    softmax.step(scores, keys.size(), sum, p.value_dim);
    if (p.dropout) {
      Scores factors;
      tile.draw_dropout(factors, keys);
      for (int j = 0; j < keys.size(); ++j) {
        for (int i = 0; i < kLanes; ++i) scores[j][i] *= factors[j][i];
      }
    }
    tile.gather(sum, p.v, keys, scores, p.value_dim);
  });
  for (int i = 0; i < tile.queries.size(); ++i) {
    tile.store(out, i, sum, p.value_dim, normalizer_of(softmax.total[i]));
    lse[p.row_index(tile.b, tile.h, tile.queries.begin + i)] = softmax.lse(i);
  }
}

// The gradient of some keys or values, summed over the query tiles.
struct KeySums {
  Span keys;
  int dim;
  std::vector<float> sums;

  KeySums(const Strided& gradient, Span span, int size)
      : keys(span), dim(size), sums(gradient ? int64_t{keys.size()} * padded(dim) : 0) {}

  explicit operator bool() const { return !sums.empty(); }

  // The tile's rows of x, padded with zeros.
  void pack(float* rows, const QueryTile& tile, const Strided& x) const {
    for (int i = 0; i < tile.queries.size(); ++i, rows += padded(dim)) {
      const float* from = tile.row(x, i);
      for (int d = 0; d < dim; ++d) rows[d] = from[d * x.stride[3]];
      std::fill(rows + dim, rows + padded(dim), 0.0F);
    }
  }

  void add(Span part, const Scores& weights, const float* rows, int count) {
    const int width = padded(dim);
    multiply({&sums[int64_t{part.begin - keys.begin} * width], width, weights[0], kLanes, 1, rows, width,
              part.size(), width, count, true});
  }

  void store(const Strided& x, int64_t b, int key_head, float factor) const {
    for (int64_t j = 0; *this && j < keys.size(); ++j) {
      auto* to = x.at<float>(x.offset(b, key_head, keys.begin + j));
      for (int d = 0; d < dim; ++d) to[d * x.stride[3]] = sums[j * padded(dim) + d] * factor;
    }
  }
};

// Adds the tile's share to dk and dv. With `owns_queries` their span is all keys, and dq and the gradients of
// the biases are computed too.
void backward_tile(const QueryTile& tile, const Gradients& g, KeySums& dk, KeySums& dv, bool owns_queries) {
  const Problem& p = tile.p;
  const int count = tile.queries.size();
  Features d_out, dq;
  tile.load(d_out, g.d_out, p.value_dim, 1);
  dq.zero(p.dim);
  alignas(64) float q_rows[kLanes * kLargestHead];
  alignas(64) float d_out_rows[kLanes * kLargestHead];
  if (dk) dk.pack(q_rows, tile, p.q);
  if (dv) dv.pack(d_out_rows, tile, g.d_out);

  const bool is_alone = d_out_factor(p, g, tile.b) == 0;
  float lse[kLanes];
  float delta[kLanes] = {};
  std::fill_n(lse, kLanes, kInfinity);
  for (int i = 0; i < count; ++i) {
    const float* out = tile.row(g.out, i);
    const float* gradient = tile.row(g.d_out, i);
    float dot = 0;
    if (g.out.stride[3] == 1 && g.d_out.stride[3] == 1) {
#pragma omp simd reduction(+ : dot)
      for (int d = 0; d < p.value_dim; ++d) dot += out[d] * gradient[d];
    } else {
      for (int d = 0; d < p.value_dim; ++d) dot += out[d * g.out.stride[3]] * d_out[d][i];
    }
    const RowTerms terms = row_terms(p, g, tile.b, tile.h, tile.queries.begin + i, is_alone ? 0 : dot);
    lse[i] = terms.lse;
    delta[i] = terms.delta;
  }

  TableEnds ends;
  tile.for_key_tiles(dk.keys, [&](Span keys) {
    Scores weights, slopes, d_scores, factors;
    tile.score(weights, slopes, keys);
    tile.dot(d_scores, p.v, keys, d_out, p.value_dim);
    if (is_alone) std::fill_n(d_scores[0], kLanes, 0.0F);
    const bool drops = static_cast<bool>(p.dropout);
    if (drops) tile.draw_dropout(factors, keys);
    if (!drops) std::fill_n(factors[0], kLanes, 1.0F);
    for (int j = 0; j < keys.size(); ++j) {
      const float* factor = factors[drops ? j : 0];
      for_lanes<kLanes>([&](int i) {
        weights[j][i] = weight_of(weights[j][i], lse[i]);
        softmax_backward(weights[j][i], d_scores[j][i], factor[i], delta[i]);
      });
    }
    const auto d_score = [&](int query, int key) { return d_scores[key][query]; };
    if (owns_queries)
      g.d_bias.add(p.bias, p.pattern, {tile.b, tile.h, tile.queries, keys}, d_score, ends, 0, 1);
    for (int j = 0; p.softcap && j < keys.size(); ++j)
      for_lanes<kLanes>([&](int i) { d_scores[j][i] *= slopes[j][i]; });
    if (dv) dv.add(keys, weights, d_out_rows, count);
    if (dk) dk.add(keys, d_scores, q_rows, count);
    if (owns_queries && g.dq) tile.gather(dq, p.k, keys, d_scores, p.dim);
  });
  g.d_bias.add_ends(p.bias, tile.h, ends);
  for (int i = 0; owns_queries && g.dq && i < count; ++i) tile.store(g.dq, i, dq, p.dim, p.scale);
}

// A task owns `chunk` keys of one key head.
void backward_by_keys(const Problem& p, const Gradients& g, int chunk, bool owns_queries) {
  const int64_t chunks = std::max<int64_t>(1, ceil_div(p.pattern.keys, chunk));
  const int64_t grain = rows_per_task(int64_t{p.pattern.queries} * chunk);
  parallel_for(p.batch * p.key_heads * chunks, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t b = task / chunks / p.key_heads;
      const auto key_head = static_cast<int>(task / chunks % p.key_heads);
      const auto first = static_cast<int>(task % chunks * chunk);
      const Span keys = {first, std::min(first + chunk, p.pattern.keys)};
      KeySums dk(g.dk, keys, p.dim);
      KeySums dv(g.dv, keys, p.value_dim);
      const auto visit_heads = [&](int64_t first_head, int64_t end_head) {
        for (auto h = static_cast<int>(first_head); h < end_head; ++h) {
          for (int query = 0; query < p.pattern.queries; query += kLanes) {
            const Reach reach = p.pattern.reach_of(b, {query, std::min(query + kLanes, p.pattern.queries)});
            if (!owns_queries && (reach.some & keys).is_empty()) continue;
            backward_tile(QueryTile(p, b, h, query), g, dk, dv, owns_queries);
          }
        }
        dk.store(g.dk, b, key_head, p.scale);
        dv.store(g.dv, b, key_head, 1);
      };
      run_vectorized(visit_heads, int64_t{key_head} * p.group, int64_t{key_head + 1} * p.group);
    }
  });
}

// Calls visit(tile) for every tile of queries. A task owns the same tile of all heads in a group.
template <class Visit>
void for_query_tiles(const Problem& p, const HeadGroups& groups, const Visit& visit) {
  const int64_t tiles = ceil_div(p.pattern.queries, kLanes);
  const int64_t grain = rows_per_task(groups.size() * kLanes * p.pattern.keys);
  vector_for(groups.count * tiles, grain, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      // Later queries see more keys, so they go first.
      const auto query = static_cast<int>(tiles - 1 - task % tiles) * kLanes;
      for (int64_t member = 0; member < groups.size(); ++member) {
        visit(QueryTile(p, groups.item(task / tiles, member), groups.head(task / tiles, member), query));
      }
    }
  });
}

// The loops compute on fp32 alone.
AttentionCall in_fp32(AttentionCall call) {
  for (Tensor* x : {&call.q, &call.k, &call.v}) *x = cast(*x, DType::f32);
  return call;
}

// See kFewKeys. Some queries may see a memory key alone.
bool is_out_too_coarse(const AttentionCall& call) {
  if (call.q.dtype() == DType::f32) return false;
  const Problem p(call);
  for (int64_t b = 0; b < p.batch; ++b) {
    if (p.pattern.key_count(b) <= kFewKeys) return true;
  }
  return call.memory_keys || needs_exact_output(call);
}

Tensor fp32_stand_in(const Tensor& out) {
  return !out || out.dtype() == DType::f32 ? out : Tensor::empty(out.shape(), DType::f32, Device::cpu);
}

void copy_back(const Tensor& out, const Tensor& stand_in) {
  if (out.raw() != stand_in.raw()) copy(out, stand_in);
}

}  // namespace

void AttentionForward::cpu() const {
  const AttentionCall inputs = in_fp32(call);
  const Problem p(inputs);
  const Tensor result = fp32_stand_in(out);
  const Strided to(result);
  auto* row_lse = lse.data<float>();
  for_query_tiles(p, HeadGroups(p, p.heads), [&](const QueryTile& tile) { forward_tile(tile, to, row_lse); });
  merge_extra_keys({result, lse, inputs});
  copy_back(out, result);
}

void AttentionBackward::cpu() const {
  AttentionBackward wide = *this;
  wide.call = in_fp32(call);
  for (Tensor* x : {&wide.out, &wide.d_out}) *x = cast(*x, DType::f32);
  if (is_out_too_coarse(call)) AttentionForward{wide.out, empty_like(lse), wide.call}.cpu();
  for (Tensor* x : {&wide.dq, &wide.dk, &wide.dv}) *x = fp32_stand_in(*x);
  const Problem p(wide.call);
  const BiasGradientSums bias_sums(wide);
  bias_sums.clear_matrix();
  const Gradients g(wide, bias_sums.target());

  // One pass makes five matmuls a tile and two make seven, but only two can share a head among threads or
  // give a bias's elements one owner each.
  constexpr int kChunk = 512;
  const bool few_heads = p.batch * p.key_heads < 4 && p.pattern.keys > kChunk;
  if (!few_heads && !g.d_bias.is_shared()) {
    backward_by_keys(p, g, std::max(p.pattern.keys, 1), true);
  } else {
    if (g.dk || g.dv) backward_by_keys(p, g, kChunk, false);
    if (g.dq || g.d_bias) {
      for_query_tiles(p, HeadGroups(p, p.heads, g.d_bias, true), [&](const QueryTile& tile) {
        KeySums none({}, {0, p.pattern.keys}, 0);
        backward_tile(tile, g, none, none, true);
      });
    }
  }
  bias_sums.finish();
  differentiate_extra_keys(wide);
  copy_back(dq, wide.dq);
  copy_back(dk, wide.dk);
  copy_back(dv, wide.dv);
}

void AttentionDropoutFactors::cpu() const {
  if (!dropout) return fill(out, 1);
  const WeightDropout mask(dropout, out.shape());
  const Strided to(out);
  const auto queries = static_cast<int>(out.size(2));
  const auto keys = static_cast<int>(out.size(3));
  parallel_for(mask.patches(out.size(0)), kGrain / 16, [&](int64_t begin, int64_t end) {
    for (int64_t patch = begin; patch < end; ++patch) mask.write_patch(to, queries, keys, patch);
  });
}

}  // namespace heed
