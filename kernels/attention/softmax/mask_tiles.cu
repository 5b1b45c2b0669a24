#include "kernels/attention/softmax/tiles.cuh"

namespace heed::flash {
namespace {

constexpr int kShows = 1, kHides = 2;  // the bits of a tile's state

// The mask's own tiles: an axis along which it repeats has one.
struct States {
  uint8_t* data;  // [items, heads, down, across]
  int items, heads, down, across;
  int tile_queries, tile_keys;

  HEED_DEVICE int of(int b, int h, int query_tile, int key_tile) const {
    return data[((int64_t{items > 1 ? b : 0} * heads + (heads > 1 ? h : 0)) * down +
                 (down > 1 ? query_tile : 0)) *
                    across +
                key_tile];
  }
};

// A block reads one tile.
__global__ void __launch_bounds__(kThreads) states_kernel(const __grid_constant__ Problem p, States states) {
  const unsigned row = blockIdx.x / states.across, head = row / states.down;
  const int first_query = row % states.down * states.tile_queries,
            first_key = blockIdx.x % states.across * states.tile_keys;
  const int rows = p.bias.mask.stride[2] == 0 ? 1 : min(states.tile_queries, p.pattern.queries - first_query);
  const int key = first_key + threadIdx.x * 16, count = min(p.pattern.keys - key, 16);
  const uint32_t existing = count > 0 ? (1U << count) - 1 : 0;
  uint32_t shown = 0, hidden = 0;
#pragma unroll 4
  for (int i = threadIdx.y; i < rows && count > 0; i += blockDim.y) {
    const uint32_t bits = mask_bits(p, head / states.heads, head % states.heads, first_query + i, key);
    shown |= bits, hidden |= ~bits;
  }
  const int shows = __syncthreads_or(shown & existing), hides = __syncthreads_or(hidden & existing);
  if (threadIdx.x == 0 && threadIdx.y == 0)
    states.data[blockIdx.x] = (shows != 0 ? kShows : 0) | (hides != 0 ? kHides : 0);
}

// A warp writes one list.
__global__ void lists_kernel(const __grid_constant__ Problem p, States states, uint16_t* entries, int* counts,
                             int64_t lists, int heads, int tiles, int other_tiles, bool by_keys, bool pairs) {
  const int64_t index = thread_index() / 32;
  if (index >= lists) return;
  const int tile = index % tiles, h = index / tiles % heads, b = index / tiles / heads;
  const int partner = pairs ? b ^ 1 : b;
  const int size = by_keys ? states.tile_keys : states.tile_queries,
            other_size = by_keys ? states.tile_queries : states.tile_keys;
  const Span rows =
      Span{tile * size, (tile + 1) * size} &
      Span{0, by_keys ? max(p.pattern.key_count(b), p.pattern.key_count(partner)) : p.pattern.queries};
  const Span seen =
      rows.is_empty() ? Span{0, 0}
      : by_keys       ? Reach(p.pattern.queries_of(b, rows.begin), p.pattern.queries_of(b, rows.end - 1)).some
                      : p.pattern.reach_of(b, rows).some;
  const int end = seen.is_empty() ? 0 : (seen.end - 1) / other_size + 1,
            group = by_keys && states.heads > 1 ? p.group : 1;
  int count = 0;
  for (int first = seen.begin / other_size; first < end; first += 32) {
    const int other = first + lane();
    int state = 0;
    for (int i = 0; i < group && other < end; ++i) {
      for (const int item : {b, partner})
        state |= states.of(item, h * group + i, by_keys ? other : tile, by_keys ? tile : other);
    }
    const uint32_t visited = __ballot_sync(~0U, (state & kShows) != 0);
    if ((state & kShows) != 0) {
      entries[index * other_tiles + count + __popc(visited & ((1U << lane()) - 1))] =
          other | ((state & kHides) != 0 ? TileLists::kMixed : 0);
    }
    count += __popc(visited);
  }
  if (lane() == 0) counts[index] = count;
}

}  // namespace

MaskTiles::MaskTiles(const Problem& p, bool by_keys, int tile_queries, int tile_keys, bool pairs) {
  const Strided& mask = p.bias.mask;
  if (!mask) return;
  const auto down = static_cast<int>(ceil_div(p.pattern.queries, tile_queries));
  const auto across = static_cast<int>(ceil_div(p.pattern.keys, tile_keys));
  States sorted = {nullptr,
                   mask.stride[0] != 0 ? static_cast<int>(p.batch) : 1,
                   mask.stride[1] != 0 ? p.heads : 1,
                   mask.stride[2] != 0 ? down : 1,
                   across,
                   tile_queries,
                   tile_keys};
  states = Tensor::empty({sorted.items, sorted.heads, sorted.down, across}, DType::u8, Device::cuda);
  sorted.data = states.data<uint8_t>();
  const unsigned packs = tile_keys / 16;
  start("attention's mask", states_kernel,
        {block_count(states.count()), {packs, std::min<unsigned>(kThreads / packs, tile_queries)}}, p,
        sorted);

  const int64_t items = sorted.items > 1 || p.pattern.key_lengths || p.pattern.documents ? p.batch : 1;
  const int heads = sorted.heads == 1 ? 1 : by_keys ? p.key_heads : p.heads;
  const int tiles = by_keys ? across : down, other_tiles = by_keys ? down : across;
  counts = Tensor::empty({items, heads, tiles}, DType::i32, Device::cuda);
  entries = Tensor::empty({counts.count(), other_tiles, sizeof(uint16_t)}, DType::u8, Device::cuda);
  auto* const to = static_cast<uint16_t*>(entries.raw());
  lists = {to, counts.data<int>(), items > 1 ? heads * tiles : 0, heads > 1 ? tiles : 0, other_tiles};
  start("attention's lists of tiles", lists_kernel, grid_of(32 * counts.count()), p, sorted, to,
        counts.data<int>(), counts.count(), heads, tiles, other_tiles, by_keys, pairs);
}

}  // namespace heed::flash
