#include "kernels/gpu/support.h"

#include <gtest/gtest.h>

#include <set>

#include "core/device.h"

namespace heed::test {
namespace {

TEST(Support, Fp8AndOverlappingMatmulsByCardAndCublas) {
  struct Row {
    int arch;
    int64_t cublas;
    bool fp8, overlaps;
  };
  for (const auto& [arch, cublas, fp8, overlaps] : std::vector<Row>{{75, 130100, false, true},
                                                                    {86, 130100, false, true},
                                                                    {89, 120100, false, true},
                                                                    {89, 120103, true, true},
                                                                    {90, 120000, true, true},
                                                                    {100, 120604, false, false},
                                                                    {100, 120803, true, false},
                                                                    {103, 130201, true, false},
                                                                    {110, 130100, true, false},
                                                                    {100, 130300, true, true},
                                                                    {120, 120604, false, true},
                                                                    {121, 130000, true, true}}) {
    EXPECT_EQ(fp8_refusal(arch, cublas).empty(), fp8) << arch << ' ' << cublas;
    EXPECT_EQ(matmuls_may_overlap(arch, cublas), overlaps) << arch << ' ' << cublas;
  }
}

TEST(Support, CudnnByCardAndVersion) {
  struct Row {
    int arch;
    int64_t cudnn;
    bool plain, deterministic;
  };
  for (const auto& [arch, cudnn, plain, deterministic] : std::vector<Row>{{90, 90501, false, false},
                                                                          {80, 90600, true, true},
                                                                          {90, 91000, false, false},
                                                                          {86, 91001, false, false},
                                                                          {90, 91002, true, true},
                                                                          {100, 91300, true, true},
                                                                          {120, 91800, false, false},
                                                                          {120, 91801, true, false},
                                                                          {121, 91900, true, false}}) {
    EXPECT_EQ(cudnn_version_refusal(arch, cudnn, false).empty(), plain) << arch << ' ' << cudnn;
    EXPECT_EQ(cudnn_version_refusal(arch, cudnn, true).empty(), deterministic) << arch << ' ' << cudnn;
  }
}

TEST(Support, AnNvidiaDeviceShowsOnLinuxAndUnderWsl) {
  static std::set<std::string> files;
  const auto shows = [](std::set<std::string> present) {
    files = std::move(present);
    return shows_nvidia_device([](const char* path) { return files.contains(path); });
  };
  EXPECT_FALSE(shows({}));
  EXPECT_TRUE(shows({"/dev/nvidiactl"}));
  EXPECT_FALSE(shows({"/dev/dxg"}));  // another maker's
  EXPECT_TRUE(shows({"/dev/dxg", "/usr/lib/wsl/lib/libcuda.so.1"}));
}

}  // namespace
}  // namespace heed::test
