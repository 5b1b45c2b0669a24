// Stores 8-bit floats by rows and by columns. A thread owns a patch of 8 × 8 elements, and transposes it in
// its registers. A warp's threads lie 8 across and 4 down, so that it writes whole 32-byte sectors of both
// results.
#pragma once

#include <cuda_fp8.h>

#include "kernels/fp8.h"
#include "kernels/gpu/cuda.cuh"

namespace heed {

HEED_DEVICE void unpack(Pack& out, uint4 bf16s) {
  const uint32_t pairs[] = {bf16s.x, bf16s.y, bf16s.z, bf16s.w};
  for (int i = 0; i < kPack; ++i)
    out[i] = __uint_as_float(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xffff0000U);
}

// Without a branch, so that the loads of all of a thread's rows can be in flight together.
HEED_DEVICE void load_aligned(Pack& out, const BFloat16* from) {
  unpack(out, __ldg(reinterpret_cast<const uint4*>(from)));
}

template <Fp8 kFormat>
HEED_DEVICE uint32_t encode_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, kFormat == Fp8::e4m3 ? __NV_E4M3 : __NV_E5M2);
#else  // Newer cards may run the code for sm_80, where CUDA's conversion goes through doubles.
  return to_fp8(kFormat, low) | to_fp8(kFormat, high) << 8;
#endif
}

// Byte `index` of each of four words.
HEED_DEVICE uint32_t gather_bytes(const uint32_t* words, int index) {
  const int pair = index | (index + 4) << 4;
  return __byte_perm(__byte_perm(words[0], words[1], pair), __byte_perm(words[2], words[3], pair), 0x5410);
}

template <Fp8 kFormat>
class Fp8Writer {
 public:
  explicit Fp8Writer(const Quantize& k)
      : rows_(k.rows.data<uint8_t>()),
        columns_(k.columns.data<uint8_t>()),
        unit_(k.unit.data<float>()),
        amax_(k.amax.data<float>()),
        expected_amax_(k.expected_amax.data<float>()),
        height_(k.rows.size(0)),
        padded_height_(round_up(height_, kFp8Multiple)),
        width_(static_cast<int>(k.width())) {}

  __device__ void begin() { scale_ = fp8_scale(kFormat, *expected_amax_); }

  // yield(values, r) gives the patch's row r, which must be zeros past the last. kInside rules out all edges.
  template <bool kInside = true, class Yield>
  HEED_DEVICE void write(int64_t row, int column, const Yield& yield) {
    uint32_t words[2][kPack];  // the left and the right half of each row
#pragma unroll
    for (int r = 0; r < kPack; ++r) {
      Pack values;
      yield(values, r);
      for (float& value : values) {
        largest_ = fmaxf(largest_, fabsf(value));
        value = scaled_for_fp8(value, scale_);
      }
      for (int i = 0; i < kPack; i += 4) {
        words[i / 4][r] = encode_pair<kFormat>(values[i], values[i + 1]) |
                          encode_pair<kFormat>(values[i + 2], values[i + 3]) << 16;
      }
    }
    if (!kInside && column >= width_) return;
    uint8_t* to = rows_ + row * width_ + column;
#pragma unroll
    for (int r = 0; r < kPack; ++r, to += width_) {
      if (kInside || row + r < height_) *reinterpret_cast<uint2*>(to) = {words[0][r], words[1][r]};
    }
    if (columns_ == nullptr || (!kInside && row >= padded_height_)) return;
    to = columns_ + column * padded_height_ + row;
#pragma unroll
    for (int i = 0; i < kPack; ++i, to += padded_height_)
      *reinterpret_cast<uint2*>(to) = {gather_bytes(words[i / 4], i % 4),
                                       gather_bytes(words[i / 4] + 4, i % 4)};
  }

  // Floats without a sign are ordered as their bits are, and a maximum is the same in any order.
  __device__ void end(bool leads_warp) {
    for (int lanes = 16; lanes > 0; lanes /= 2) largest_ = fmaxf(largest_, exchange(largest_, lanes));
    if (!leads_warp) return;
    if (largest_ > __ldcg(amax_)) atomicMax(reinterpret_cast<int*>(amax_), __float_as_int(largest_));
    if (blockIdx.x == 0) *unit_ = 1 / scale_;
  }

 private:
  uint8_t *rows_, *columns_;
  float *unit_, *amax_;
  const float* expected_amax_;
  int64_t height_, padded_height_;
  int width_;
  float scale_ = 1, largest_ = 0;
};

}  // namespace heed
