// The index arithmetic and the tiles of the neighborhood kernels. None of this needs a GPU.
#include "kernels/attention/neighborhood/plan.h"
#include "random_axis.h"

namespace heed::test {
namespace {

using namespace neighborhood;

TEST(NeighborhoodGeometry, SpansAndTheirInverseHoldExactlyWhatIsSeen) {
  for (unsigned seed = 0; seed < 3000; ++seed) {
    Dice dice(seed);
    const reference::GridAxis a = random_axis(dice, 30);
    const Axis axis = {static_cast<int>(a.length), static_cast<int>(a.window), static_cast<int>(a.dilation),
                       static_cast<int>(a.stride), a.causal};
    const auto group = static_cast<int>(dice.between(0, std::min(a.dilation, a.length) - 1));
    const int size = axis.group_size(group);
    for (int i = 0; i < size; ++i) {
      for (int j = 0; j < size; ++j) {
        const bool seen = a.slot(group + i * a.dilation, group + j * a.dilation).has_value();
        ASSERT_TRUE(axis.keys_of(i, size).holds(j) == seen && axis.queries_of(j, size).holds(i) == seen)
            << seed;
      }
      for (const auto span_of : {&Axis::keys_of, &Axis::queries_of}) {
        const Span span = (axis.*span_of)(i, size), before = (axis.*span_of)(std::max(i - 1, 0), size);
        ASSERT_TRUE(Span({0, size}).holds(span) && span.holds(i) && before.begin <= span.begin &&
                    before.end <= span.end)
            << seed;
      }
    }
  }
}

TEST(NeighborhoodPlan, AlwaysFitsInSharedMemory) {
  for (unsigned seed = 0; seed < 3000; ++seed) {
    Dice dice(seed);
    Geometry geometry;
    for (auto a = dice.between(0, 2); a < kAxes; ++a) {
      const reference::GridAxis r = random_axis(dice, dice.among({6, 60, 800}));
      geometry.axes[a] = {static_cast<int>(r.length), static_cast<int>(r.window),
                          static_cast<int>(std::min(r.dilation, r.length)), static_cast<int>(r.stride),
                          r.causal};
    }
    // Up to two tensors of 256 floats.
    const int64_t cap = dice.among({65536, 101376, 232448}), token = 16 + 128 * dice.between(1, 16);
    const Footprint needs = {token, 16 * token + dice.between(576, 2880), 480, dice.among({8, 12, 16}),
                             dice.one_in(2)};
    const BlockPlan plan = plan_block(geometry, dice.one_in(2), needs, cap);
    const int64_t warps = volume_of(plan.warps);
    ASSERT_TRUE(plan.bytes <= cap && plan.bytes == needs.block_bytes + warps * needs.warp_bytes +
                                                       plan.position_bytes() + plan.table_bytes +
                                                       int64_t{plan.chunk[0]} * plan.plane_bytes)
        << seed;
    ASSERT_TRUE(volume_of(plan.tile) <= kTileRows && warps >= 1 && warps <= kMostWarps) << seed;
    ASSERT_TRUE(std::ranges::min(plan.chunk) >= 1 && std::ranges::max(plan.chunk) <= kLongestChunk &&
                volume_of(plan.chunk) <= kLargestChunk)
        << seed;
    ASSERT_TRUE(plan.chunk[2] * token <= plan.line_bytes &&
                plan.chunk[1] * plan.line_bytes <= plan.plane_bytes &&
                (plan.line_bytes | plan.plane_bytes) % 16 == 0)
        << seed;
  }
}

TEST(NeighborhoodPlan, FitsTheTileToTheWindow) {
  EXPECT_EQ(tile_shape({{{}, {128, 13}, {128, 13}}}, false), (Point{1, 4, 4}));
  EXPECT_EQ(tile_shape({{{5, 5}, {256, 5}, {256, 5}}}, false), (Point{5, 1, 3}));
  EXPECT_EQ(tile_shape({{{}, {256, 49}, {64, 1}}}, true), (Point{1, 16, 1}));
}

TEST(NeighborhoodPlan, DivisorsDivideExactly) {
  for (const int64_t value :
       {1LL, 2LL, 3LL, 7LL, 640LL, 65537LL, (1LL << 30) + 1, (1LL << 31) - 1, 1LL << 31, 3LL << 40}) {
    for (const int64_t near : {int64_t{1}, value, INT32_MAX / value * value, int64_t{INT32_MAX}}) {
      for (int64_t n = std::max<int64_t>(near - 1, 0); n <= std::min<int64_t>(near + 1, INT32_MAX); ++n) {
        EXPECT_EQ(Divisor(value).quotient<unsigned>(n), n / value) << n << " / " << value;
        EXPECT_EQ(Divisor(value).remainder<unsigned>(n), n % value) << n << " % " << value;
      }
    }
  }
}

TEST(NeighborhoodPlan, SmallBoxesDivideExactly) {
  for (int length = 1; length <= kLongestChunk; ++length) {
    for (const Point size :
         {Point{kLargestChunk / length, 1, length}, Point{kLargestChunk / length, length, 1}}) {
      const SmallBox box(size);
      for (int n = 0; n < box.volume; ++n) {
        const int line = n / size[2];
        ASSERT_TRUE(box[n] == (Point{line / size[1], line % size[1], n % size[2]})) << length;
      }
    }
  }
}

}  // namespace
}  // namespace heed::test
