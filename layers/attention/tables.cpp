#include "layers/attention/tables.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/map.h"
#include "kernels/math.h"

namespace heed {
namespace {

constexpr int64_t kRadius = PositionBias::kRadius;
constexpr int64_t kDistances = 2 * kRadius + 1;
constexpr int64_t kBuckets = 32;
constexpr int64_t kMostTokens = 1 << 15;  // on a grid
constexpr int64_t kFewTokens = 256;       // on which no whole tile is hidden
constexpr float kOffTheTable = 1 << 23;   // An index outside a table reads as 0.

bool is_seen(const AttentionOptions& options, size_t axis, int64_t offset) {
  if (options.causal && offset > 0) return false;
  if (options.window.empty()) return true;
  const int64_t window = options.window[options.window.size() == 1 ? 0 : axis];
  const int64_t before = options.causal ? window - 1 : window / 2;
  return offset >= -before && offset < window - before;
}

}  // namespace

const Var* add_bias_table(const AttentionSetup& setup, const char* name, Shape shape,
                          const std::function<float(int64_t)>& distance_at) {
  const auto alibi = [distance_at, slopes = alibi_slopes(setup.model.heads), size = count_of(shape)](
                         int64_t i) { return -slopes[i / size] * std::abs(distance_at(i % size)); };
  shape.insert(shape.begin(), setup.model.heads);
  return &setup.parameters.add(setup.name + name, shape, {.pattern = alibi});
}

Shape offsets_of(Shape grid) {
  for (int64_t& size : grid) size = 2 * size - 1;
  return grid;
}

Shape place_of(int64_t index, Shape sizes) {
  for (size_t axis = sizes.size(); axis-- > 0;) index /= std::exchange(sizes[axis], index % sizes[axis]);
  return sizes;
}

AttentionCall plain_call(const AttentionOptions& options, const Heads& heads, const Pass& pass,
                         uint32_t site) {
  return {.q = heads.q.value,
          .k = heads.k.value,
          .v = heads.v.value,
          .scale = static_cast<float>(options.scale.value_or(1 / std::sqrt(heads.q.size(3)))),
          .dropout = pass.dropout(options.dropout, site),
          .deterministic = numerics().deterministic,
          .training = pass.is_training() || Tape::is_recording(),
          .softcap = static_cast<float>(options.own.get<SoftmaxOptions>().softcap.value_or(0))};
}

// A geometric series for the largest power of two, and for the other heads the values between its terms.
std::vector<float> alibi_slopes(int64_t heads) {
  const auto whole = static_cast<int64_t>(std::bit_floor<uint64_t>(heads));
  std::vector<float> slopes(heads);
  for (int64_t h = 0; h < heads; ++h) {
    const double term = h < whole ? static_cast<double>(h + 1) : static_cast<double>(h - whole) + 0.5;
    slopes[h] = static_cast<float>(std::exp2(-8 * term / static_cast<double>(whole)));
  }
  return slopes;
}

// Half of a side's buckets hold one distance each. The others grow geometrically, up to the radius.
int32_t t5_bucket(int64_t distance, bool causal) {
  const int64_t side = causal ? kBuckets : kBuckets / 2;
  const int64_t exact = side / 2;
  int64_t bucket = causal ? std::max<int64_t>(-distance, 0) : std::abs(distance);
  if (bucket > exact) {
    const auto doublings = [&](int64_t to) {
      return std::log2(static_cast<double>(to) / static_cast<double>(exact));
    };
    bucket =
        exact + static_cast<int64_t>(static_cast<double>(exact) * doublings(bucket) / doublings(kRadius));
  }
  return static_cast<int32_t>(std::min(bucket, side - 1) + (!causal && distance > 0 ? side : 0));
}

PositionBias::PositionBias(const AttentionSetup& setup) : kind_(setup.options.bias) {
  if (kind_ == BiasKind::alibi) {
    constant_ =
        &setup.parameters.add_constant(Tensor::from(alibi_slopes(setup.model.heads), {setup.model.heads}));
  } else if (kind_ == BiasKind::relative) {
    table_ = add_bias_table(setup, ".relative_bias", {kDistances}, [](int64_t i) { return i - kRadius; });
  } else if (kind_ == BiasKind::learned) {
    table_ = add_bias_table(setup, ".learned_bias", {setup.length(), setup.length()},
                            [length = setup.length()](int64_t i) { return i % length - i / length; });
  } else if (kind_ == BiasKind::t5) {
    std::vector<int32_t> buckets(kDistances);
    std::vector<int64_t> nearest(kBuckets, kRadius);
    for (int64_t distance = -kRadius; distance <= kRadius; ++distance) {
      const int32_t bucket = buckets[distance + kRadius] = t5_bucket(distance, setup.options.causal);
      nearest[bucket] = std::min(nearest[bucket], std::abs(distance));
    }
    constant_ = &setup.parameters.add_constant(Tensor::from(buckets, {kDistances}));
    table_ = add_bias_table(setup, ".t5_bias", {kBuckets}, [nearest](int64_t i) { return nearest[i]; });
  }
}

AttentionExtras PositionBias::tables(int64_t length, int64_t queries, int64_t keys) const {
  if (table_ == nullptr) return {};
  if (kind_ == BiasKind::learned) {
    require(length <= table_->size(1), "the model has learned a bias for ", table_->size(1),
            " tokens, and got ", length);
    if (queries == table_->size(1)) return {.bias = *table_};
    return {.bias = slice(slice(*table_, 1, length - queries, length), 2, length - keys, length)};
  }
  // An entry's gradient is a sum over the whole batch, which could overflow fp16.
  const Var table = cast(*table_, DType::f32);
  if (kind_ == BiasKind::relative) return {.relative_bias = table};
  return {.relative_bias = transpose(embedding(transpose(table, 0, 1), *constant_), 0, 1)};
}

bool GridBias::is_needed(const AttentionSetup& setup) {
  const AttentionOptions& options = setup.options;
  return (setup.grid.size() > 1 || setup.model.class_token) &&
         (options.causal || !options.window.empty() || options.bias != BiasKind::none);
}

GridBias::GridBias(const AttentionSetup& setup) {
  const Shape& grid = setup.grid;
  const AttentionOptions& options = setup.options;
  const int64_t tokens = setup.length() + (setup.model.class_token ? 1 : 0), heads = setup.model.heads;
  require(options.window.size() <= 1 || options.window.size() == grid.size(), "model.attention.window lists ",
          options.window.size(), " axes, but the tokens lie on a grid of ", grid);
  require(tokens <= kMostTokens, "with a window or a bias, ", options.kind,
          " attention takes a grid of at most ", kMostTokens, " tokens, and got ", grid,
          "; use neighborhood, or a larger model.patch");

  const Shape offsets = offsets_of(grid);
  const std::vector<float> slopes = options.bias == BiasKind::alibi ? alibi_slopes(heads) : std::vector{0.0F};
  std::vector<float> hidden, fixed, distances;
  std::vector<int32_t> slots;
  for (int64_t index = 0; index < count_of(offsets); ++index) {
    const Shape place = place_of(index, offsets);
    bool seen = true;
    float distance = 0;
    int32_t slot = 0;
    for (size_t axis = 0; axis < grid.size(); ++axis) {
      const int64_t offset = place[axis] - (grid[axis] - 1);
      seen = seen && is_seen(options, axis, offset);
      distance = std::hypot(distance, static_cast<float>(offset));
      slot = slot * kBuckets + t5_bucket(offset, options.causal);
    }
    for (const float slope : slopes) fixed.push_back(seen ? -slope * distance : -kInfinity);
    hidden.push_back(seen ? 0 : 1);
    distances.push_back(distance);
    slots.push_back(slot);
  }
  std::vector<float> codes(tokens, kOffTheTable);
  const Shape steps = contiguous_strides(offsets);
  for (int64_t token = 0; token < setup.length(); ++token) {
    const Shape place = place_of(token, grid);
    codes[token] =
        static_cast<float>(std::inner_product(place.begin(), place.end(), steps.begin(), int64_t{0}));
  }
  Parameters& parameters = setup.parameters;
  const bool has_bias = options.bias != BiasKind::none;
  if (std::ranges::count(hidden, 1) > 0 && (!has_bias || tokens > kFewTokens))
    hidden_ = &parameters.add_constant(Tensor::from(hidden, {count_of(offsets), 1}));
  if (has_bias)
    fixed_ = &parameters.add_constant(Tensor::from(fixed, {count_of(offsets), std::ssize(slopes)}));
  query_codes_ = &parameters.add_constant(Tensor::from(codes, {tokens, 1}));
  const int64_t centre = count_of(offsets) / 2;
  for (float& code : codes) code = code == kOffTheTable ? -code : code + static_cast<float>(centre);
  key_codes_ = &parameters.add_constant(Tensor::from(codes, {tokens}));

  // As on a sequence, a table starts as ALiBi. One for each pair starts at 0.
  if (options.bias == BiasKind::learned)
    pairs_ = &parameters.add(setup.name + ".learned_bias", {heads, tokens, tokens},
                             {.pattern = [](int64_t) { return 0.0F; }});
  if (options.bias != BiasKind::relative && options.bias != BiasKind::t5) return;
  Shape shape = offsets;
  if (options.bias == BiasKind::t5) {
    std::ranges::fill(shape, kBuckets);
    slots_ = &parameters.add_constant(Tensor::from(slots, {std::ssize(slots)}));
    std::vector<float> nearest(count_of(shape), std::ranges::max(distances));
    for (size_t i = 0; i < slots.size(); ++i) nearest[slots[i]] = std::min(nearest[slots[i]], distances[i]);
    distances = nearest;
  }
  table_ = add_bias_table(setup, slots_ != nullptr ? ".t5_bias" : ".relative_bias", shape,
                          [distances](int64_t i) { return distances[i]; });
}

GridBias::Pairs GridBias::operator()(DType dtype) const {
  const int64_t tokens = key_codes_->size(0);
  const Tensor offsets = Tensor::empty({tokens, tokens}, DType::i32, key_codes_->device());
  launch(Map{.op = MapOp::subtract, .out = offsets, .a = *key_codes_, .b = *query_codes_});
  Tensor mask;
  if (hidden_ != nullptr) {
    mask = Tensor::empty(offsets.shape(), DType::u8, offsets.device());
    const Tensor hidden = embedding(*hidden_, offsets).value.view(offsets.shape());
    launch(Map{.op = MapOp::affine, .out = mask, .a = hidden, .scale = -1, .shift = 1});
  }
  if (fixed_ == nullptr) return {{}, mask};

  Var by_offset = *fixed_;
  if (table_ != nullptr) {
    const Var table = transpose(reshape(cast(*table_, DType::f32), {table_->size(0), -1}), 0, 1);
    by_offset = (slots_ != nullptr ? embedding(table, *slots_) : table) + by_offset;
  }
  Var bias = permute(embedding(by_offset, offsets), {2, 0, 1});
  if (pairs_ != nullptr) bias = bias + *pairs_;
  // Its gradient is a sum over the whole batch, which could overflow fp16. Either way the rows become dense.
  return {dtype == DType::bf16 ? cast(bias, dtype) : reshape(reshape(bias, {-1}), bias.shape()), mask};
}

}  // namespace heed
