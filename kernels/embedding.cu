// Backward sorts the rows by id and cuts them into stretches, so that a frequent id is shared by many
// threads. The stretch in which an id first appears adds to the table; later ones leave a carry each,
// and a second launch adds those.
#include <cub/device/device_radix_sort.cuh>

#include "kernels/embedding.h"
#include "kernels/gpu/cuda.cuh"

namespace heed {
namespace {

constexpr int kStretch = 16;

// A thread's pack of a [rows, width] tensor.
struct Place {
  int64_t row;
  int64_t column;
  int64_t count;

  __device__ explicit Place(int64_t width, int64_t index = thread_index())
      : row(index / ceil_div(width, kPack)),
        column((index - row * ceil_div(width, kPack)) * kPack),
        count(width - column) {}
};

Grid grid_of_packs(int64_t rows, int64_t width) { return grid_of(rows * ceil_div(width, kPack)); }

template <class T>
__global__ void embed(T* out, const T* table, const uint32_t* ids, int64_t rows, int64_t entries,
                      int64_t width) {
  const Place place(width);
  if (place.row >= rows) return;
  const uint32_t id = ids[place.row];
  Pack values;
  load(values, table + id * width + place.column, id < entries ? place.count : 0);
  store(out + place.row * width + place.column, values, place.count);
}

// Ids outside the table all become `entries`, which keeps the keys short.
__global__ void prepare_sort(uint32_t* keys, uint32_t* order, const uint32_t* ids, int64_t rows,
                             uint32_t entries) {
  if (thread_index() >= rows) return;
  keys[thread_index()] = min(ids[thread_index()], entries);
  order[thread_index()] = thread_index();
}

template <class T>
HEED_DEVICE void add_pack(Pack& sums, const T* from, int64_t count) {
  Pack values;
  load(values, from, count);
  for (int i = 0; i < kPack; ++i) sums[i] += values[i];
}

HEED_DEVICE bool continues(const uint32_t* keys, int64_t first) {
  return first > 0 && keys[first - 1] == keys[first];
}

template <class T>
__global__ void add_stretches(float* d_table, float* carries, const T* d_out, const uint32_t* keys,
                              const uint32_t* order, int64_t rows, int64_t entries, int64_t width) {
  const Place place(width);
  const int64_t end = min((place.row + 1) * kStretch, rows);
  for (int64_t at = place.row * kStretch; at < end && keys[at] < entries;) {
    const uint32_t id = keys[at];
    const bool is_carry = continues(keys, at);
    float* result = (is_carry ? carries + place.row * width : d_table + id * width) + place.column;
    Pack sums;
    load(sums, result, is_carry ? 0 : place.count);
    for (; at < end && keys[at] == id; ++at)
      add_pack(sums, d_out + order[at] * width + place.column, place.count);
    store(result, sums, place.count);
  }
}

// The threads that share threadIdx.y share a pack, and divide its carries among them.
__global__ void add_carries(float* d_table, const float* carries, const uint32_t* keys, int64_t rows,
                            int64_t entries, int64_t width) {
  const Place place(width, row_index());
  const int64_t first = place.row * kStretch;
  const uint32_t id = first < rows ? keys[first] : entries;
  // Only the stretch with an id's first carry has work.
  const bool has_work =
      id < entries && continues(keys, first) && !(first > kStretch && keys[first - kStretch - 1] == id);
  if (!__any_sync(~0U, has_work)) return;

  Pack sums = {};
  float* result = d_table + id * width + place.column;
  if (has_work) {
    // Finding the end first lets the loads below overlap. nvcc miscompiles std::bit_floor in a kernel.
    int64_t last = place.row;
    for (int64_t leap = int64_t{1} << (63 - __clzll(rows / kStretch)); leap > 0; leap /= 2) {
      if ((last + leap) * kStretch < rows && keys[(last + leap) * kStretch] == id) last += leap;
    }
    if (threadIdx.x == 0) load(sums, result, place.count);
#pragma unroll 4
    for (int64_t stretch = place.row + threadIdx.x; stretch <= last; stretch += blockDim.x)
      add_pack(sums, carries + stretch * width + place.column, place.count);
  }
  for (float& sum : sums) sum = reduce_row(sum, Plus());
  if (has_work && threadIdx.x == 0) store(result, sums, place.count);
}

const uint32_t* unsigned_ids(const Tensor& ids) { return static_cast<const uint32_t*>(ids.raw()); }

}  // namespace

void Embed::cuda() const {
  with_float(out.dtype(), [&]<class T>(T) {
    start("embedding", embed<T>, grid_of_packs(ids.count(), table.size(1)), out.data<T>(), table.data<T>(),
          unsigned_ids(ids), ids.count(), table.size(0), table.size(1));
  });
}

void EmbedBackward::cuda() const {
  if (d_out.count() == 0) return;
  const int64_t rows = ids.count();
  const int64_t entries = d_table.size(0);
  const int64_t width = d_table.size(1);
  const Tensor lists = Tensor::empty({4, rows}, DType::i32, Device::cuda);
  const auto list = [&](int i) { return static_cast<uint32_t*>(lists.raw()) + i * rows; };
  cub::DoubleBuffer<uint32_t> keys(list(0), list(1));
  cub::DoubleBuffer<uint32_t> order(list(2), list(3));
  start("embedding backward", prepare_sort, grid_of(rows), keys.Current(), order.Current(), unsigned_ids(ids),
        rows, static_cast<uint32_t>(entries));

  size_t bytes = 0;
  const auto sort = [&](void* scratch) {
    const int bits = std::max<int>(1, std::bit_width<uint64_t>(entries));
    check_cuda(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, order, static_cast<int>(rows), 0, bits,
                                               current_stream()),
               "sorting token ids");
  };
  sort(nullptr);  // This call only sets `bytes`.
  const Tensor scratch = Tensor::empty({static_cast<int64_t>(bytes)}, DType::u8, Device::cuda);
  sort(scratch.raw());

  const Tensor carries = Tensor::empty({ceil_div(rows, kStretch), width}, DType::f32, Device::cuda);
  const Grid grid = grid_of_packs(carries.size(0), width);
  with_float(d_out.dtype(), [&]<class T>(T) {
    start("embedding backward", add_stretches<T>, grid, d_table.data<float>(), carries.data<float>(),
          d_out.data<T>(), keys.Current(), order.Current(), rows, entries, width);
  });
  // Narrow tables leave threads to spare, and are those whose ids are most frequent.
  const int64_t packs = carries.size(0) * ceil_div(width, kPack);
  start("embedding backward", add_carries, grid_of_rows(packs, row_block((1 << 19) / packs, 32)),
        d_table.data<float>(), carries.data<float>(), keys.Current(), rows, entries, width);
}

}  // namespace heed
