// Works out the Hopper tier's tasks ahead of its kernels.
#include "kernels/attention/softmax/hopper.cuh"

namespace heed::flash {
namespace {

constexpr int kFar = 2048;  // queries from which ALiBi hides enough to repay a pass over q and k
constexpr int64_t kSectionBytes = 16 << 20;  // what stays in L2 beside the tensors that stream through it

// Raises largest[b, h] to the squared length of each row, as bits, which are ordered as the floats are.
// Sixteen lanes share a row.
template <class T>
__global__ void lengths_kernel(int* largest, Strided x, int heads, int rows, int dim) {
  const int feature = threadIdx.x % 16 * kPack, b = blockIdx.x / heads, h = blockIdx.x % heads;
  int most = 0;
#pragma unroll 4
  for (int first = blockIdx.y * 16; first < rows; first += gridDim.y * 16) {
    Pack pack;
    const int row = min(first + static_cast<int>(threadIdx.x) / 16, rows - 1);
    const uint4 bits =
        *reinterpret_cast<const uint4*>(x.at<T>(x.offset(b, h, row) + min(feature, dim - kPack)));
    unpack(pack, reinterpret_cast<const Stored<T>&>(bits));
    float sum = 0;
    for (const float value : pack) sum += feature < dim ? value * value : 0;
    for (int lanes = 8; lanes > 0; lanes /= 2) sum += exchange(sum, lanes);
    most = max(most, __float_as_int(fabsf(sum)));
  }
  if (feature == 0) atomicMax(largest + blockIdx.x, most);
}

// A query that sees its own position gives a key at distance d a weight of at most
// exp(2 · scale · |q| · |k| - slope · d), and the kernels flush weights below exp(-88) to 0.
__global__ void horizons_kernel(const __grid_constant__ Problem p, int* horizons, const float* q,
                                const float* k, int heads) {
  const int64_t index = thread_index();
  if (index >= p.batch * heads) return;
  const int share = p.heads / heads;
  float horizon = 0;
  for (int64_t head = index * share; head < (index + 1) * share; ++head) {
    const float slope = p.bias.slopes.load(head % p.heads * p.bias.slopes.stride[3]);
    const float distance = (88 + 2.01F * p.scale * sqrtf(q[head]) * sqrtf(k[head / p.group])) / slope;
    horizon = fmaxf(horizon, distance >= 0 && distance < p.pattern.keys ? distance : p.pattern.keys);
  }
  horizons[index] = static_cast<int>(horizon) + 1;
}

Tensor find_horizons(const Problem& p, int heads) {
  const Tensor lengths = Tensor::zeros({p.batch * (p.heads + p.key_heads)}, DType::f32, Device::cuda);
  float *const of_q = lengths.data<float>(), *const of_k = of_q + p.batch * p.heads;
  const auto measure = [&](float* largest, const Strided& x, int count, int rows) {
    const dim3 blocks(p.batch * count, std::min<int64_t>(ceil_div(rows, 128), 1024));
    start("attention's lengths", x.dtype == DType::f16 ? lengths_kernel<Float16> : lengths_kernel<BFloat16>,
          {blocks, kThreads}, reinterpret_cast<int*>(largest), x, count, rows, p.dim);
  };
  measure(of_q, p.q, p.heads, p.pattern.queries);
  measure(of_k, p.k, p.key_heads, p.pattern.keys);
  const Tensor horizons = Tensor::empty({p.batch * heads}, DType::i32, Device::cuda);
  start("attention's horizons", horizons_kernel, grid_of(horizons.count()), p, horizons.data<int>(), of_q,
        of_k, heads);
  return horizons;
}

__global__ void plan_kernel(const __grid_constant__ Problem p, const __grid_constant__ Plan plan,
                            int64_t spans, int64_t line_floats) {
  const int64_t index = thread_index();
  if (index == 0) *plan.taken = 0;
  if (index < line_floats) {
    const int h = index / plan.line_length, place = index % plan.line_length;
    const float slope = p.bias.slopes ? p.bias.slopes.load(h * p.bias.slopes.stride[3]) : 0;
    const int distance = place - plan.line_origin - p.pattern.position(0);
    plan.line[index] = place == plan.line_length - 1 ? slope : p.bias.of_distance(h, distance);
  }
  if (index >= spans) return;
  const int b = index / (plan.tiles * plan.tile_rows), row = index % (plan.tiles * plan.tile_rows);
  const int live = plan.by_keys ? p.pattern.key_count(b) : p.pattern.queries;
  const auto span_of = [&](int i) {
    return plan.by_keys ? p.pattern.queries_of(b, i) : p.pattern.keys_of(b, i);
  };
  const Strided& mask = p.bias.mask;
  const bool is_shown = row < live && (!plan.masks_keys || *mask.at<uint8_t>(mask.offset(b, 0, 0, row)) != 0);
  plan.spans[index] = is_shown ? span_of(row) : Span{0, 0};
  if (row % plan.tile_rows != 0) return;
  // The blocks of a pair visit the same tiles.
  const int end = min(row + plan.tile_rows, plan.pairs ? max(live, p.pattern.key_count(b ^ 1)) : live);
  uint32_t shown = !plan.masks_keys || plan.in_order;  // An order needs tiles without gaps.
  for (int key = row; key < end && shown == 0; key += 16) {
    const uint32_t bits = mask_bits(p, b, 0, 0, key) | (plan.pairs ? mask_bits(p, b ^ 1, 0, 0, key) : 0);
    shown = bits & ((1U << min(end - key, 16)) - 1);
  }
  const Span seen = row < end && shown != 0 ? Reach(span_of(row), span_of(end - 1)).some : Span{0, 0};
  plan.reaches[index / plan.tile_rows] =
      seen.is_empty() ? Span{0, 0} : Span{seen.begin / plan.other_rows, (seen.end - 1) / plan.other_rows + 1};
}

}  // namespace

int two_waves(int tasks_of_head) {
  return static_cast<int>(ceil_div(2 * gpu_info().multiprocessors, tasks_of_head));
}

int section_size(int64_t head_bytes, int tiles) {
  return static_cast<int>(std::clamp<int64_t>(kSectionBytes / head_bytes, 1, two_waves(tiles)));
}

PlanStorage::PlanStorage(const Problem& p, const Tiling& tiling) : plan{} {
  const auto [by_keys, tile_queries, tile_keys, splits, pairs, in_order] = tiling;
  plan.masks_keys = by_keys && is_key_mask(p.bias.mask);
  if (!plan.masks_keys) plan.lists = mask.emplace(p, by_keys, tile_queries, tile_keys, pairs).lists;
  plan.splits = splits;
  plan.pairs = pairs;
  plan.in_order = in_order;
  plan.other_rows = by_keys ? tile_queries : tile_keys;
  plan.shift = by_keys ? -p.pattern.position(0) : p.pattern.position(0);
  plan.by_keys = by_keys;
  plan.batch = static_cast<int>(pairs ? p.batch / 2 : p.batch);
  plan.heads = by_keys ? p.key_heads : p.heads;
  plan.tile_rows = by_keys ? tile_keys : tile_queries;
  plan.tiles = static_cast<int>(ceil_div(by_keys ? p.pattern.keys : p.pattern.queries, plan.tile_rows));
  plan.item_step = p.pattern.documents || p.pattern.key_lengths || plan.masks_keys;
  // The items that share a bias go together, unless L2 holds all of it and of its gradient: their additions
  // to the gradient would only wait for each other.
  const bool is_cached =
      by_keys && int64_t{6} * p.heads * p.pattern.queries <= kSectionBytes / p.pattern.keys;
  plan.batch_first = p.bias.dense && p.bias.dense.stride[0] == 0 && !is_cached;
  const int64_t head_bytes =
      by_keys ? int64_t{8} * p.group * p.pattern.queries * p.dim : int64_t{4} * p.pattern.keys * p.dim;
  plan.section = section_size(head_bytes, plan.tiles);
  if (pairs) plan.section = (plan.section + 1) / 2;
  const int64_t tiles = (plan.item_step != 0 ? p.batch : 1) * plan.tiles, rows = tiles * plan.tile_rows;
  spans = Tensor::empty({rows + tiles + 1, 2}, DType::i32, Device::cuda);
  plan.spans = static_cast<Span*>(spans.raw());
  plan.reaches = plan.spans + rows;
  plan.taken = &plan.reaches[tiles].begin;
  if (p.bias.has_distances()) {
    plan.line_origin = static_cast<int>(round_up(p.pattern.queries, tile_queries));
    plan.line_length = plan.line_origin + static_cast<int>(round_up(p.pattern.keys, tile_keys)) + 1;
    line = Tensor::empty({p.heads, plan.line_length}, DType::f32, Device::cuda);
    plan.line = line.data<float>();
  }
  const bool sees_itself = p.pattern.queries <= p.pattern.keys && !p.pattern.key_lengths && !p.bias.mask;
  // An order counts on every task's whole reach.
  if (p.bias.slopes && !p.bias.table && sees_itself && !in_order && p.pattern.queries >= kFar) {
    horizons = find_horizons(p, plan.heads);
    plan.horizons = horizons.data<int>();
  }
  const int64_t line_floats = int64_t{p.heads} * plan.line_length;
  start("attention's plan", plan_kernel, grid_of(std::max(rows, line_floats)), p, plan, rows, line_floats);
}

Grid PlanStorage::grid(int threads, int64_t shared_bytes) const {
  const int together = plan.pairs ? 2 : 1;
  return {together * std::min(plan.count(), gpu_info().multiprocessors / together), threads, shared_bytes};
}

}  // namespace heed::flash
