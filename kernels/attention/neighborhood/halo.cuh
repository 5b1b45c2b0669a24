// A block copies the halo of its patch to shared memory, a chunk at a time, from where the tokens lie.
#pragma once

#include "kernels/attention/neighborhood/layout.cuh"

namespace heed {

class Halo {
 public:
  const Patch& patch;

 protected:
  struct Chunk {
    Point first, size;
  };

  HEED_DEVICE Halo(const GridProblem& p, const BlockLayout& layout, void* memory)
      : patch(static_cast<BlockHeader*>(memory)->patch),
        p_(p),
        layout_(layout),
        memory_(static_cast<char*>(memory)) {
    if (threadIdx.x < kAxes) layout.tiling.find(header().patch, p.geometry, blockIdx.x, threadIdx.x);
    __syncthreads();
  }

  HEED_DEVICE unsigned item() const { return patch.b; }
  HEED_DEVICE BlockHeader& header() const { return *reinterpret_cast<BlockHeader*>(memory_); }
  HEED_DEVICE int rows_at(int a, int tile, int position) const {
    return layout_.positions[a] + (tile * layout_.plan.positions(a) + position) * sizeof(uint16_t);
  }
  HEED_DEVICE int slot_of(const Point& local) const {
    return layout_.chunk + local[0] * layout_.plan.plane_bytes + local[1] * layout_.plan.line_bytes +
           local[2] * layout_.slot.bytes;
  }
  HEED_DEVICE QueryTerms& terms_in(int slot) const {
    return reinterpret_cast<QueryTerms*>(memory_ + slot + layout_.slot.bytes)[-1];
  }
  HEED_DEVICE int entries_ahead(const Point& at) const {
    return at[0] * layout_.entry_pitch[0] + at[1] * layout_.entry_pitch[1] + at[2];
  }

  // Starts to copy the entries that the chunk can need, and returns the first.
  template <bool kByKeys>
  HEED_DEVICE int fetch_table(const Chunk& chunk, const float* table) const {
    const int least = layout_.middle_entry + entries_ahead(point_of([&](int a) {
                        return kByKeys ? patch.first[a] - (chunk.first[a] + chunk.size[a] - 1)
                                       : chunk.first[a] - patch.last[a];
                      }));
    const int first = max(least, 0), count = min(layout_.plan.table_bytes / 4, layout_.entries - first);
#pragma unroll 1
    for (int e = thread_; e < count; e += blockDim.x)
      copy_async<4>(reinterpret_cast<float*>(memory_ + layout_.table) + e, table + first + e, 1);
    return first;
  }

  // Moves to the next chunk, or back to the first if there is none.
  HEED_DEVICE bool advance(Point& done) const {
#pragma unroll
    for (int a = kAxes - 1; a >= 0; --a) {
      if ((done[a] += layout_.plan.chunk[a]) < patch.halo_size[a]) return true;
      done[a] = 0;
    }
    return false;
  }

  // Some lanes take one tensor at one place of a line, and go down the lines of a plane. If the chunk has
  // only one line, they go along it.
  template <int kParts, class Products>
  HEED_DEVICE void fetch_chunk(const Products& products, const Chunk& chunk, int head,
                               const GridTokens& first, const GridTokens& second) const {
    constexpr int kLanes = Products::kCopiers * kParts;
    const int part = thread_ / Products::kCopiers % kParts, together = blockDim.x / kLanes;
    GridTokens x = first;
    if (part == 1) x = second;
    const bool is_line = chunk.size[1] == 1;
    const SmallBox places({1, kLargestChunk, is_line ? min(chunk.size[2], together) : chunk.size[2]});
    const int slot_step = is_line ? together * layout_.slot.bytes : layout_.plan.line_bytes;
    const int64_t offset_step = is_line ? x.stride[2] * p_.geometry.axes[2].dilation * together
                                        : x.line_stride * p_.geometry.axes[1].dilation;
#pragma unroll 1
    for (int n = thread_ / kLanes; n < chunk.size[0] * places.size[2]; n += together) {
      const Point local = {places[n][1], 0, places[n][2]};
      const Point token =
          p_.geometry.token(patch, point_of([&](int a) { return chunk.first[a] + local[a]; }));
      const int count = is_line ? places[chunk.size[2] - 1 - local[2]][1] + 1 : chunk.size[1];
      products.template fetch<Products::kCopiers>(
          thread_, part, x,
          {slot_of(local), x.offset_of(item(), head, token), count, slot_step, offset_step});
    }
  }

  HEED_DEVICE void fetch_terms(const Chunk& chunk, int head, const QueryTerms* terms) const {
    const SmallBox box(chunk.size);
    terms += p_.query_index(item(), head, p_.geometry.token(patch, chunk.first));
#pragma unroll 1
    for (int n = thread_; n < box.volume; n += blockDim.x) {
      int ahead = 0;
      unrolled<kAxes>([&](int a) {
        ahead = ahead * p_.geometry.axes[a].length + box[n][a] * p_.geometry.axes[a].dilation;
      });
      copy_async<16>(reinterpret_cast<Float16*>(&terms_in(slot_of(box[n]))),  // as a pack of 16 bytes
                     reinterpret_cast<const Float16*>(terms + ahead), kPack);
    }
  }

  // One warp finds, for each tile along axis a, what it reaches of the chunk and which rows see each
  // position.
  template <bool kByKeys>
  HEED_DEVICE void map_axis(const Chunk& chunk, int a) const {
    const int origin = a == 0 ? chunk.first[0] : a == 1 ? chunk.first[1] : chunk.first[2];
    const int size = a == 0 ? chunk.size[0] : a == 1 ? chunk.size[1] : chunk.size[2];
    const int tiles = layout_.warps.size[a], length = layout_.tile.size[a];
    const int first = patch.first[a], last = patch.last[a];
    const int own_lane = thread_ % 32;

    // Two lanes take a tile, for its first and its last row.
    const int tile_first = first + own_lane / 2 * length;
    const Span span =
        p_.geometry.seen(patch, a, min(tile_first + own_lane % 2 * (length - 1), last), kByKeys);
    const int begin = max(span.begin - origin, 0), own_end = max(min(span.end - origin, size), 0);
    int end = __shfl_down_sync(~0U, own_end, 1);
    if (tile_first > last || end <= begin) {
      end = begin;
    } else if (!kByKeys &&
               a == kAxes - 1) {  // A diagonal of add_to_table must end in the line where it starts.
      const bool is_even = p_.geometry.axes[kAxes - 1].stride == 1 && !p_.geometry.documents;
      end = min(end + layout_.run - 1, is_even ? own_end + length - 1 : INT32_MAX);
    }
    if (own_lane % 2 == 0 && own_lane / 2 < tiles)
      header().reach[a][own_lane / 2] = {begin, end - begin, SmallBox::inverse(end - begin),
                                         rows_at(a, own_lane / 2, begin)};

#pragma unroll 1
    for (int position = own_lane; position < size + layout_.run - 1; position += 32) {
      const Span rows = p_.geometry.seen(patch, a, origin + min(position, size - 1), !kByKeys) &
                        Span{first, position < size ? last + 1 : first};
#pragma unroll 1
      for (int tile = 0, start = first; tile < tiles; ++tile, start += length) {
        const auto before = [&](int row) {
          return 1U << max(min(row - start, length), 0) * layout_.row_steps[a];
        };
        *reinterpret_cast<uint16_t*>(memory_ + rows_at(a, tile, position)) =
            layout_.first_rows[a] * (before(max(rows.end, rows.begin)) - before(rows.begin));
      }
    }
  }

  const GridProblem& p_;
  const BlockLayout& layout_;
  char* memory_;
  unsigned thread_;
};

}  // namespace heed
