// What a block of any GPU kernel scans: some columns of one segment of one head of one scan.
// A sequence of several segments takes three launches. The first sums what each segment adds to the state,
// the second carries those sums along, and the third scans each segment from the state before it.
#pragma once

#include "kernels/attention/linear/plan.h"
#include "kernels/gpu/mma.cuh"

namespace heed::lightning {

// One launch, of scans that have the same sizes.
struct ScanWork {
  ScanProblem scans[ScanGroup::kMostScans];
  int count, parts, segments, segment_length, stages, planes;
  float* states;  // [sequences, segments - 1, planes, depth, width], after each segment but the last
  float* losses;  // [sequences, segments - 1]: the share of the state that each of those takes away
  bool is_summing;
};

// In fp16 the scale would push small gradients out of range before they are rounded. So the sums leave it out
// until they are written, and so does the state of a reverse scan.
template <class T>
HEED_DEVICE float sum_scale(const ScanProblem& p) {
  return std::is_same_v<T, Float16> && fabsf(p.scale) > 1e-12F ? p.scale : 1;
}
template <class T>
HEED_DEVICE float state_scale(const ScanProblem& p) {
  return p.is_reverse() ? sum_scale<T>(p) : 1;
}

// A state may lie far outside the range of fp16. This power of two brings the sum of the magnitudes in a
// warp's row i near 2¹⁴. A sum is quicker to find than a maximum.
template <class T, class State>
HEED_DEVICE float unit_of(State& state, int i) {
  if constexpr (!std::is_same_v<T, Float16>) return 1;
  float parts[2] = {fabsf(state(i, 0)), fabsf(state(i, 1))};
  unrolled<State::kOwnColumns - 2>([&](int j) { parts[j % 2] += fabsf(state(i, j + 2)); });
  float sum = parts[0] + parts[1];
  sum += exchange(sum, 1);
  sum += exchange(sum, 2);
  return __uint_as_float((max(__float_as_uint(sum) >> 23, 15U) - 14) << 23);
}

HEED_DEVICE float inverse_of(float unit) { return __uint_as_float((254U << 23) - __float_as_uint(unit)); }

// A head's state in memory. Past its edges it reads as 0 and takes no writes.
struct StateView {
  float* data = nullptr;
  int64_t row_stride = 0, column_stride = 0;
  int rows = 0, columns = 0;

  // The part from (row, column) on. Constant indices into it cost little.
  __device__ StateView from(int row, int column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride, rows - row,
            columns - column};
  }
  __device__ float load(int row, int column) const {
    return row < rows && column < columns ? data[row * row_stride + column * column_stride] : 0;
  }
  __device__ void store(int row, int column, float value) const {
    if (row < rows && column < columns) data[row * row_stride + column * column_stride] = value;
  }
};

// Neighbouring blocks differ in their columns or their scan, so each finds the others' reads in the cache.
struct Segment {
  static constexpr int kChunk = ScanProblem::kChunk;

  const ScanWork& work;
  unsigned scan;
  const ScanProblem& p;
  unsigned part, sequence, b, h;
  int index, begin, end;
  float slope;
  bool answers;  // If not, it only advances the state.

  // With `follows_memory`, a reverse scan has a forward one's chunks, so it may begin before its token 0.
  __device__ explicit Segment(const ScanWork& all, int chunk = kChunk, bool follows_memory = false)
      : work(all), scan(blockIdx.x / work.parts % work.count), p(work.scans[scan]) {
    part = blockIdx.x % work.parts;
    sequence = blockIdx.x / work.parts;
    b = sequence / work.count / static_cast<unsigned>(p.heads);
    h = sequence / work.count % static_cast<unsigned>(p.heads);
    index = blockIdx.y;
    begin = index * work.segment_length;
    if (follows_memory && p.is_reverse()) begin -= static_cast<unsigned>(-p.length) % chunk;
    end = min(begin + work.segment_length, static_cast<int>(p.length));
    slope = p.slope(h);
    answers = !work.is_summing && p.q.rows > 0;
    if (!answers && !work.is_summing && !is_last()) {
      begin = end;
    } else if (work.is_summing && slope * work.segment_length > kForgotten) {
      // Tokens that the decay has wiped out by the segment's end need not be read.
      begin = max(begin, end - (static_cast<int>(kForgotten / slope) / chunk + 1) * chunk);
    }
  }

  __device__ bool is_last() const { return index == work.segments - 1; }

  // The whole warp calls it.
  template <int kRows = kChunk>
  __device__ Chunk chunk(int top, const float* decays) const {
    const int first = max(top, 0);
    // The next chunk's ids, so that it need not wait for them.
    if (const int64_t later = top + kRows + threadIdx.x; p.documents && threadIdx.x < kRows && later < end)
      asm volatile("prefetch.global.L1 [%0];" ::"l"(
          p.documents.at<char>(p.documents.offset(0, 0, b, later) * size_of(p.documents.dtype))));
    uint64_t starts = 0;
    for (int i = 0; i < kRows && p.documents; i += 32)
      starts |= uint64_t{__ballot_sync(~0U, p.starts_document(b, first + i + threadIdx.x % 32))} << i;
    return {p, decays, min(end, top + kRows) - first, starts};
  }

  __device__ StateView first_state(int plane) const {
    if (index > 0) return work.is_summing ? StateView() : carried(index - 1, plane);
    return plane == 0 && begin <= 0 ? given(p.first_state) : StateView();
  }

  __device__ StateView last_state(int plane) const {
    if (work.is_summing) return carried(index, plane);
    return is_last() && plane == work.planes - 1 ? given(p.last_state) : StateView();
  }

  // `is_broken` says whether a document started in the segment.
  __device__ void note_loss(bool is_broken) const {
    if (!work.is_summing || part != 0 || threadIdx.x != 0) return;
    work.losses[sequence * (work.segments - 1) + index] =
        is_broken ? 1 : -expm1f(-slope * work.segment_length);
  }

 private:
  __device__ StateView given(const ScanProblem::Operand& x) const {
    if (!x) return {};
    return {x.at<float>(x.offset(b, h, 0)), x.stride[2], x.stride[3], p.q.columns, p.v.columns};
  }

  __device__ StateView carried(int segment, int plane) const {
    const int64_t place = (int64_t{sequence} * (work.segments - 1) + segment) * work.planes + plane;
    return {work.states + place * p.q.columns * p.v.columns, p.v.columns, 1, p.q.columns, p.v.columns};
  }
};

void start_plain_scans(const ScanWork& work, dim3 blocks);
void start_split_scans(const ScanWork& work, dim3 blocks, const ScanPlan& plan);
void start_portable_scans(const ScanWork& work, dim3 blocks, const ScanPlan& plan);
void start_hopper_scans(const Scan* scans, const ScanWork& work, dim3 blocks, const ScanPlan& plan);

}  // namespace heed::lightning
