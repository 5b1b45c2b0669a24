// The number formats of registers and of the tensor cores' operands.
#pragma once

#include <cuda_fp8.h>

#include <cmath>

#include "core/half.h"
#include "tests/emulator/machine.h"

namespace heed::emulator {

// The low `bits` of x, extended to 64 as T's sign says.
template <class T>
T extended(uint64_t x, int bits) {
  return static_cast<T>(x << (64 - bits)) >> (64 - bits);
}

inline uint64_t extended(uint64_t x, Type type) {
  return type.is_signed() ? extended<int64_t>(x, type.bits) : extended<uint64_t>(x, type.bits);
}

enum class Format { f32, tf32, f16, bf16, e4m3, e5m2 };

// Of a type's name, or of a pair's.
inline Format format_of(std::string_view name) {
  const std::array names = {"f32", "tf32", "f16", "bf16", "e4m3", "e5m2"};
  size_t i = 0;
  while (!name.starts_with(names.at(i))) ++i;
  return static_cast<Format>(i);
}

inline int bits_in(Format format) { return format <= Format::tf32 ? 32 : format <= Format::bf16 ? 16 : 8; }

inline float widened(uint64_t x, Format format) {
  const auto low = static_cast<uint16_t>(x);
  switch (format) {
    case Format::f32:
      return float_of(x);
    case Format::tf32:
      return float_of(x & 0xffffe000);
    case Format::f16:
      return static_cast<float>(std::bit_cast<Float16>(low));
    case Format::bf16:
      return float_of(x << 16);
    default:
      return widened(__nv_cvt_fp8_to_halfraw(low & 0xff, format == Format::e4m3 ? __NV_E4M3 : __NV_E5M2).x,
                     Format::f16);
  }
}

// To the nearest; eight bits saturate.
inline uint64_t narrowed(float x, Format format) {
  switch (format) {
    case Format::f32:
      return bits_of(x);
    case Format::tf32:
      return std::isfinite(x) ? (bits_of(x) + 0x1000) & 0xffffe000 : bits_of(x);
    case Format::f16:
      return Float16(x).bits;
    case Format::bf16:
      return BFloat16(x).bits;
    default:
      return __nv_cvt_float_to_fp8(x, __NV_SATFINITE, format == Format::e4m3 ? __NV_E4M3 : __NV_E5M2);
  }
}

}  // namespace heed::emulator
