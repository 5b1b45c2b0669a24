#include <cmath>

#include "layers/models/vision.h"
#include "layers/ops/general.h"

namespace heed {
namespace {

// [side, places]: a Gaussian window at each place where it fits, so that a matmul filters one axis.
Tensor windows_along(int64_t side) {
  constexpr int64_t kTaps = 11;
  constexpr double kDeviation = 1.5;
  const int64_t taps = std::min(kTaps, side), places = side - taps + 1;
  const auto weight = [&](int64_t tap) {
    return std::exp(-0.5 * std::pow(static_cast<double>(2 * tap - taps + 1) / 2 / kDeviation, 2));
  };
  double total = 0;
  for (int64_t tap = 0; tap < taps; ++tap) total += weight(tap);
  std::vector<float> windows(side * places);
  for (int64_t place = 0; place < places; ++place) {
    for (int64_t tap = 0; tap < taps; ++tap)
      windows[(place + tap) * places + place] = static_cast<float>(weight(tap) / total);
  }
  return Tensor::from(windows, {side, places});
}

}  // namespace

Ssim::Ssim(Parameters& parameters, int64_t height, int64_t width)
    : down_(&parameters.add_constant(windows_along(height))),
      across_(&parameters.add_constant(windows_along(width))) {}

// The usual formula, rewritten in x + y and x − y. That takes four filters in place of five, and rounding in
// the variances cannot lower the score of two equal images.
Var Ssim::operator()(const Var& x, const Var& y) const {
  constexpr float kMeanFloor = 0.01F * 0.01F, kVarianceFloor = 0.03F * 0.03F;  // for pixels from 0 to 1
  const auto moments = [&](const Var& images) {
    const auto filtered = [&](const Var& v) { return matmul(transpose(matmul(v, *across_), 2, 3), *down_); };
    const Var planes = permute(images, {0, 3, 1, 2}) * 0.5F, centre = filtered(planes);
    return std::pair(centre, filtered(planes * planes) - centre * centre);
  };
  const auto agreement = [](const Var& of_sum, const Var& of_gap, float floor) {
    return of_gap / ((of_sum + of_gap) * -0.5F + -floor) + 1;
  };
  const auto [sum_mean, sum_variance] = moments(x + y);
  const auto [gap_mean, gap_variance] = moments(x - y);
  const Var brightness = sum_mean + 1;
  const Var each = agreement(brightness * brightness, gap_mean * gap_mean, kMeanFloor) *
                   agreement(sum_variance, gap_variance, kVarianceFloor);
  return mean(reshape(each, {x.size(0), -1}), 1);
}

}  // namespace heed
