// Tensors whose elements follow from their index alone.
#pragma once

#include <cmath>
#include <variant>

#include "kernels/dropout.h"
#include "kernels/launch.h"

namespace heed {

// start, start + 1, …
struct Counting {
  int64_t start = 0;

  HEED_HOST_DEVICE float operator()(int64_t index) const { return static_cast<float>(start + index); }
};

// Independent normal numbers, by the Box-Muller transform.
struct Normal {
  uint64_t seed;
  uint32_t site;
  float mean;
  float deviation;

  HEED_HOST_DEVICE float operator()(int64_t index) const {
    const RandomBits bits = philox(seed, 0, site, index);
    return mean + deviation * sqrtf(-2 * logf(bits.uniform(0))) * cosf(6.2831853F * bits.uniform(1));
  }
};

// For [positions, 2, frequencies]: the cosines, then the sines, of position × base^(-frequency /
// frequencies).
struct Sinusoids {
  int64_t frequencies;
  int64_t first_position = 0;
  double base = 10000;

  // In double, as in fp32 the angle of a late position would keep few digits.
  HEED_HOST_DEVICE double frequency(int64_t index) const {
    return pow(base, -static_cast<double>(index % frequencies) / static_cast<double>(frequencies));
  }

  HEED_HOST_DEVICE float operator()(int64_t index, double slowing = 1) const {
    const int64_t row = index / frequencies, position = first_position + row / 2;
    const double angle = static_cast<double>(position) * frequency(index) * slowing;
    return static_cast<float>(row % 2 == 0 ? cos(angle) : sin(angle));
  }
};

// Likewise, with the wavelengths from `ramp_end` on stretched by `factor`. From `ramp_start` to there, the
// share of a frequency that is divided by `factor` grows in a line with the frequency.
struct StretchedSinusoids {
  Sinusoids plain;
  double factor, ramp_start, ramp_end;

  HEED_HOST_DEVICE float operator()(int64_t index) const {
    const double wavelength = 6.283185307179586 / plain.frequency(index);
    double share = wavelength >= ramp_end ? 1 : 0;
    if (wavelength > ramp_start && wavelength < ramp_end)
      share = ramp_end * (wavelength - ramp_start) / (wavelength * (ramp_end - ramp_start));
    return plain(index, 1 - share + share / factor);
  }
};

// What dropout multiplies each element by. Fused kernels draw the same factors without storing them.
struct DropoutFactors {
  DropoutMask mask;

  HEED_HOST_DEVICE float operator()(int64_t index) const {
    float factors[DropoutMask::kGroup];
    mask.factors(index - index % DropoutMask::kGroup, factors);
    return factors[index % DropoutMask::kGroup];
  }
};

using Formula = std::variant<Counting, Normal, Sinusoids, StretchedSinusoids, DropoutFactors>;

struct Generate {
  Tensor out;  // fp32
  Formula formula;

  Device check() const;
  void cpu() const;
  void cuda() const;
  Cost cost() const { return {.bytes = traffic({out})}; }
};

Tensor generate(const Shape& shape, Device device, const Formula& formula);

}  // namespace heed
