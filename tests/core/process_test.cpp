#include "core/process.h"

#include <gtest/gtest.h>

#include <csignal>
#include <thread>

namespace heed::test {
namespace {

void signal_twice() {
  handle_signals();
  const StopRequests requests;
  std::raise(SIGTERM);
  std::fprintf(stderr, "recorded %d", StopRequests::signal());
  std::this_thread::sleep_for(std::chrono::milliseconds(250));  // sooner, it would count as an echo
  std::raise(SIGINT);
}

TEST(SignalsDeathTest, TheFirstIsRecordedAndTheSecondEndsTheProcess) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(signal_twice(), testing::ExitedWithCode(128 + SIGINT), "recorded 15");
  EXPECT_EXIT((handle_signals(), std::raise(SIGTERM)), testing::ExitedWithCode(128 + SIGTERM), "");
}

}  // namespace
}  // namespace heed::test
