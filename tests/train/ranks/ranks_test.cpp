// Ranks as real processes. On the CPU they use the double; on a GPU they share it, and use NCCL.
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <thread>

#include "support/corpus.h"
#include "tiny.h"
#include "train/ranks/placement.h"
#include "train/ranks/socket.h"
#include "train/step/hardware.h"

namespace heed::test {
namespace {

namespace fs = std::filesystem;

const Conditions kDouble = {.with_double = true};

template <class Condition>
bool comes_true(const Condition& condition) {
  for (int i = 0; i < 12000 && !condition(); ++i) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  return condition();
}

// The processes that work in the sandbox, by rank. One that heed did not start as a rank has -1.
std::map<int, pid_t> processes_in(const Sandbox& box) {
  std::map<int, pid_t> found;
  for (const fs::path& process : fs::directory_iterator("/proc")) {
    std::error_code ignored;
    if (!fs::equivalent(process / "cwd", box.path(), ignored)) continue;
    const std::string variables = box.read(process / "environ");
    const size_t at = variables.find("HEED_RANK=");
    found[at == std::string::npos ? -1 : std::stoi(variables.substr(at + 10))] =
        std::stoi(process.filename());
  }
  return found;
}

// As a launcher that neither watches nor kills would set them.
Words rank_variables(int rank, int size, const Socket& port) {
  return {message("RANK=", rank), message("LOCAL_RANK=", rank), message("WORLD_SIZE=", size),
          message("LOCAL_WORLD_SIZE=", size), message("HEED_RENDEZVOUS=localhost:", port.port())};
}

class Ranks : public OnEachDevice {
 protected:
  Outcome train(int ranks, const Words& arguments, const Words& environment = {}) const {
    return box_.start_ranks(ranks, kTiny + arguments, {.environment = environment}).wait();
  }

  // The run that was stopped goes on from its checkpoint, on two ranks as on one. Then it is removed.
  void expect_to_resume() const {
    EXPECT_TRUE(processes_in(box_).empty());
    fs::copy(box_.path() / "run", box_.path() / "copy", fs::copy_options::recursive);
    const size_t step = box_.column("run", "train", "loss").size() + 3;
    const Words further = kEndless + Words{"--stop-after", std::to_string(step)};
    EXPECT_TRUE(ends_with(box_.start_ranks(2, further).wait(), 0, {"Resuming after step"}));
    EXPECT_TRUE(ends_with(box_.run(further + Words{"run.dir=copy"}), 0));
    EXPECT_EQ(box_.column("run", "train", "loss").size(), step);
    EXPECT_TRUE(box_.are_alike("run", "copy"));
    for (const char* run : {"run", "copy"}) fs::remove_all(box_.path() / run);
  }

  Sandbox box_{device()};
};

TEST_P(Ranks, GiveOneRanksFirstFiftyLosses) {
  const Words common = {"train.steps=50", "train.batch=7",           "model.layers=2",
                        "data.test=0.1",  "train.validate_every=25", "train.checkpoint_every=25"};
  ASSERT_TRUE(ends_with(train(1, common), 0));
  for (const auto& [ranks, own] :
       std::vector<std::pair<int, Words>>{{2, {}},
                                          {3, {"train.micro_batch=2", "model.recompute=true"}},
                                          {2, {"optimizer.shard=true", "train.micro_batch=3"}},
                                          {3, {"optimizer.shard=true"}}}) {
    SCOPED_TRACE(message(ranks, " ranks with ", own));
    const Outcome outcome =
        train(ranks, common + own + Words{"run.dir=several", "--overwrite"}, {"HEED_BUCKET_BYTES=8192"});
    ASSERT_TRUE(ends_with(outcome, 0));
    EXPECT_EQ(json::parse(outcome.out).at("ranks"), ranks);
    EXPECT_EQ(outcome.err.find("warning"), std::string::npos) << outcome.err;  // as of weights that differ
    EXPECT_EQ(outcome.err.find("Run folder"), outcome.err.rfind("Run folder"));
    EXPECT_TRUE(box_.are_alike("run", "several"));
    const std::vector<double> one = box_.column("run", "train", "loss"),
                              several = box_.column("several", "train", "loss");
    ASSERT_EQ(several.size(), 50);
    for (size_t i = 0; i < 50; ++i) EXPECT_NEAR(several[i], one.at(i), 1e-4) << "step " << i + 1;
  }
}

TEST_P(Ranks, ACheckpointDependsOnNeitherTheirNumberNorSharding) {
  ASSERT_TRUE(ends_with(train(1, {"run.dir=straight"}), 0));
  ASSERT_TRUE(ends_with(train(2, {"optimizer.shard=true", "--stop-after", "7"}), 0));
  for (const auto& [ranks, shard] : {std::pair(1, "true"), std::pair(3, "false"), std::pair(3, "true")}) {
    const std::string copy = message("on-", ranks, shard);
    fs::copy(box_.path() / "run", box_.path() / copy, fs::copy_options::recursive);
    ASSERT_TRUE(ends_with(train(ranks, {"run.dir=" + copy, message("optimizer.shard=", shard)}), 0,
                          {"Resuming after step 7"}));
    EXPECT_TRUE(box_.are_alike("straight", copy));
  }
  ASSERT_TRUE(ends_with(train(2, {"optimizer.shard=true"}), 0));
  ASSERT_TRUE(ends_with(train(2, {"optimizer.shard=true", "run.dir=unbroken"}), 0));
  EXPECT_TRUE(box_.are_identical("run", "unbroken"));
  const Outcome again = train(2, {});
  EXPECT_TRUE(ends_with(again, 0, {"has finished"}));
  EXPECT_EQ(json::parse(again.out), box_.read_json("run/summary.json"));
}

// Its parts of a bucket are unequal, for which NCCL has other calls.
TEST_P(Ranks, ShardAnOutsideOptimizerByWholeParameters) {
  if (device() == Device::cpu) GTEST_SKIP() << "the example has no double; RanksInThreads covers the CPU";
  const Conditions lion = {.environment = {"HEED_BUCKET_BYTES=8192"}, .program = "train-lion"};
  const Words common = kTiny + Words{"optimizer.name=lion", "optimizer.shard=true"};
  ASSERT_TRUE(ends_with(box_.start_ranks(1, common + Words{"run.dir=one"}, lion).wait(), 0));
  ASSERT_TRUE(ends_with(box_.start_ranks(3, common + Words{"--stop-after", "7"}, lion).wait(), 0));
  ASSERT_TRUE(ends_with(box_.start_ranks(2, common, lion).wait(), 0, {"Resuming after step 7"}));
  EXPECT_TRUE(box_.are_alike("one", "run"));
}

TEST_P(Ranks, TakeTheSameStepsAndDecisionsWithFewExamples) {
  // 17 windows to train on, and 1 to validate.
  box_.write("short.txt", generated_text(17 * 16 + 1));
  box_.write("held.txt", "zzzz qqqq");
  const Words data = kTiny + Words{"data.path=short.txt", "data.validation=held.txt"};
  EXPECT_TRUE(box_.is_alike_on_ranks(data + Words{"train.batch=8", "train.epochs=2"}));
  EXPECT_EQ(box_.read_json("several/summary.json").at("steps"), 5);
  // The test split is scored with the best weights, which rank 0 alone reads.
  EXPECT_TRUE(
      box_.is_alike_on_ranks(data + Words{"train.batch=2", "train.steps=100", "train.validate_every=2",
                                          "train.patience=2", "data.test=corpus.txt", "optimizer.shard=true"},
                             3));
  EXPECT_EQ(box_.read_json("several/summary.json").at("stopped_early"), true);
}

TEST_P(Ranks, GiveOneRanksLossesAndMetricsInEveryTask) {
  // 50 images of 8 × 8 and their labels, as IDX files, and a table with gaps.
  box_.write("pictures",
             std::string("\0\0\x08\x03\0\0\0\x32\0\0\0\x08\0\0\0\x08", 16) + generated_text(50 * 64));
  std::string labels("\0\0\x08\x01\0\0\0\x32", 8), table = "a,b\n";
  for (int i = 0; i < 50; ++i) labels += static_cast<char>(i % 3);
  for (int i = 0; i < 200; ++i)
    table += message(std::sin(i / 3.0), ',', i % 17 == 5 ? "NA" : message(i % 7), '\n');
  box_.write("labels", labels);
  box_.write("table.csv", table);
  box_.write("task.yaml", R"(
model: {layers: 1, width: 16, heads: 2, dropout: 0.1, patch: 4}
optimizer: {lr: 0.003, warmup: 2, shard: true}
train: {steps: 8, batch: 7, validate_every: 4, log_every: 1}
)");
  for (const char* optimizer : {"optimizer.name=adamw", "optimizer.name=muon"}) {
    SCOPED_TRACE(optimizer);
    const Words images = {"task.yaml",     "data.path=pictures", "data.validation=0.2",
                          "data.test=0.1", "data.flip=true",     optimizer};
    EXPECT_TRUE(box_.is_alike_on_ranks(images + Words{"task=classify", "data.labels=labels"}));
    EXPECT_TRUE(box_.is_alike_on_ranks(images + Words{"task=reconstruct", "model.bits=6"}));
    for (const char* kind : {"model.kind=patch", "model.kind=encoder_decoder"})
      EXPECT_TRUE(box_.is_alike_on_ranks({"task.yaml", "task=forecast", "data.path=table.csv",
                                          "data.context=16", "data.horizon=4", kind, optimizer}));
  }

  // Rank 0 alone reads the weights that a run starts from.
  ASSERT_TRUE(ends_with(box_.train(), 0));
  EXPECT_TRUE(box_.is_alike_on_ranks(kTiny + Words{"model.from=run", "train.steps=4"}));
}

TEST_P(Ranks, AKilledOneIsNamedAndEndsTheRest) {
  for (const int victim : {2, 0}) {
    Process process = box_.start_ranks(3, kEndless);
    box_.wait_for_step(process, 9);
    kill(processes_in(box_).at(victim), SIGKILL);
    EXPECT_TRUE(ends_with(
        process.wait(), 1,
        {message("rank ", victim, " has gone"), message("rank ", victim, " was ended by signal 9")}));
    expect_to_resume();
  }
}

TEST_P(Ranks, ASignalToOneOrToTheSupervisorStopsAllAfterTheSameStep) {
  for (const auto& [rank, number] : {std::pair(1, SIGINT), std::pair(-1, SIGUSR1)}) {
    Process process = box_.start_ranks(2, kEndless + Words{"optimizer.shard=true"});
    box_.wait_for_step(process, 3);
    kill(processes_in(box_).at(rank), number);
    EXPECT_TRUE(ends_with(process.wait(), 128 + number, {"Stopped after step"}));
    EXPECT_EQ(box_.column("run", "train", "loss").size(), box_.saved_step());
    expect_to_resume();
  }
}

TEST_P(Ranks, AReadErrorOnOneEndsAll) {
  constexpr size_t kTokens = 600'000;  // so many that the file is mapped, and a change to it shows
  const Socket port = Socket::reserve();
  const auto start = [&](int rank) {
    const std::string copy =
        box_.write(message(rank, "/tokens.bin"), shard_of(std::vector<uint32_t>(kTokens, 1)));
    return box_.start(
        kEndless + Words{"data.path=" + copy, "data.vocabulary=4", "data.validation=0", "--devices", "0,0"},
        {.environment = rank_variables(rank, 2, port), .with_double = device() == Device::cpu});
  };
  Process leader = start(0), follower = start(1);
  box_.wait_for_step(leader, 5);
  std::fstream(box_.path() / "1/tokens.bin") << shard_of(std::vector<uint32_t>(kTokens, 999));
  EXPECT_TRUE(ends_with(leader.wait(), 2, {"rank 1: ", "1/tokens.bin"}));
  EXPECT_TRUE(ends_with(follower.wait(), 2, {"rank 1: ", "1/tokens.bin"}));
  EXPECT_GE(box_.saved_step(), 4);
}

TEST_P(Ranks, NoneOutlivesTheSupervisor) {
  Process process = box_.start_ranks(2, kEndless);
  box_.wait_for_step(process, 2);
  process.signal(SIGKILL);
  EXPECT_TRUE(comes_true([&] { return processes_in(box_).empty(); }));
}

HEED_ON_EACH_DEVICE(Ranks);

class Launch : public testing::Test {
 protected:
  Outcome with_fault(const std::string& fault, const Words& environment = {}) const {
    return box_
        .start_ranks(3, kTiny + Words{"--overwrite"},
                     {.environment = environment + Words{"DOUBLE_FAULT=" + fault}})
        .wait();
  }

  Process start(int rank, int size, const Words& arguments = kTiny, const Words& environment = {}) const {
    return box_.start(arguments,
                      {.environment = rank_variables(rank, size, port_) + environment, .with_double = true});
  }

  Sandbox box_;
  Socket port_ = Socket::reserve();
};

TEST_F(Launch, FaultsOnOneRankEndAll) {
  EXPECT_TRUE(ends_with(with_fault("nan 1 6"), 1, {"diverged at step 6", "last/ still holds step 4"}));
  EXPECT_TRUE(ends_with(with_fault("link 2 6"), 1, {"rank 2: the link is down"}));
  EXPECT_TRUE(processes_in(box_).empty());
  EXPECT_TRUE(ends_with(with_fault("drift 1 6"), 0, {"warning: the ranks' weights differ"}));
}

TEST_F(Launch, AKilledRankIsNamedEvenIfTheNetworkFailsFirst) {
  Process leader = start(0, 2, kEndless);
  Process survivor = start(1, 2, kEndless, {"DOUBLE_FAULT=link 1 6"});
  box_.wait_for_step(leader, 4);
  std::this_thread::sleep_for(std::chrono::seconds(1));
  leader.signal(SIGKILL);
  EXPECT_TRUE(ends_with(survivor.wait(), 1, {"rank 0 has gone"}));
}

// A busy machine can use up a short timeout before the fault that is meant to. So an attempt that a timeout
// ended in the wrong way, and no other, is made again with more seconds.
testing::AssertionResult given_time(const std::function<testing::AssertionResult(int seconds)>& attempt) {
  for (int seconds = 1;; seconds *= 4) {
    testing::AssertionResult result = attempt(seconds);
    if (result || seconds > 16 || std::string(result.message()).find("_TIMEOUT)") == std::string::npos)
      return result;
  }
}

TEST_F(Launch, ARankThatIsStuckIsNamed) {
  EXPECT_TRUE(given_time([&](int seconds) {
    return ends_with(with_fault("stuck 1 6", {message("HEED_STALL_TIMEOUT=", seconds)}), 1,
                     {"step 4/20", message("rank 1 made no progress for ", seconds, " s")});
  }));
  EXPECT_TRUE(given_time([&](int seconds) {
    return ends_with(with_fault("stuck 1 0", {message("HEED_TIMEOUT=", seconds)}), 1,
                     {message("rank 1 made no progress for ", seconds, " s"), "the start of"});
  }));
}

TEST_F(Launch, ARankThatIsSilentIsNamed) {
  EXPECT_TRUE(given_time([&](int seconds) {
    fs::remove_all(box_.path() / "run");
    Process silent = start(1, 3, kEndless), other = start(2, 3, kEndless);
    Process leader = start(0, 3, kEndless, {message("HEED_TIMEOUT=", seconds)});
    comes_true([&] { return box_.log().size() >= 2 || !leader.is_running(); });
    if (!leader.is_running()) return testing::AssertionFailure() << leader.wait().err;
    silent.signal(SIGSTOP);
    const Words words = {message("rank 1 has been silent for ", seconds, " s")};
    const testing::AssertionResult named = ends_with(leader.wait(), 1, words);
    return named ? ends_with(other.wait(), 1, words) : named;
  }));
}

TEST_F(Launch, RanksThatNeverArriveAreNamed) {
  const Socket unused = Socket::reserve();
  Process orphan =
      start(1, 2, kTiny, {"HEED_TIMEOUT=1", message("HEED_RENDEZVOUS=localhost:", unused.port())});
  EXPECT_TRUE(given_time([&](int seconds) {
    Process present = start(2, 4), leader = start(0, 4, kTiny, {message("HEED_TIMEOUT=", seconds)});
    const Words words = {"ranks 1, 3 of 4 did not arrive", message("within ", seconds, " s")};
    const testing::AssertionResult named = ends_with(leader.wait(), 1, words);
    return named ? ends_with(present.wait(), 1, words) : named;
  }));
  EXPECT_TRUE(ends_with(orphan.wait(), 1, {"rank 0 did not arrive", "1 s"}));
  EXPECT_FALSE(box_.has("run"));
}

TEST_F(Launch, RankZeroListensOnLoopbackAndTurnsStrangersAway) {
  Process leader = start(0, 2, kTiny, {"HEED_JOB=ours"});
  std::ostringstream entry;
  entry << "0100007F:" << std::uppercase << std::hex << port_.port() << " 00000000:0000 0A";
  ASSERT_TRUE(comes_true([&] { return box_.read("/proc/net/tcp").find(entry.str()) != std::string::npos; }));
  std::string failure;
  const Socket mute = Socket::connect(kLoopback, port_.port(), failure);
  const Socket browser = Socket::connect(kLoopback, port_.port(), failure);
  const std::string request = "GET / HTTP/1.1\r\n" + std::string(5000, 'x');
  ASSERT_EQ(write(browser.descriptor(), request.data(), request.size()), request.size());
  EXPECT_TRUE(ends_with(start(1, 2, kTiny, {"HEED_JOB=theirs"}).wait(), 2, {"another job"}));
  EXPECT_TRUE(ends_with(start(1, 3, kTiny, {"HEED_JOB=ours"}).wait(), 2, {"another number of ranks"}));
  EXPECT_TRUE(ends_with(start(0, 2).wait(), 1, {"cannot listen", "HEED_RENDEZVOUS"}));
  const Outcome follower = start(1, 2, kTiny, {"HEED_JOB=ours"}).wait();
  EXPECT_TRUE(follower.status == 0 && follower.out.empty() && follower.err.empty()) << follower.err;
  expect_one_ranks_result(box_, leader.wait());
}

TEST_F(Launch, RanksMustShareConfigAndDataButNotPaths) {
  box_.write("moved.txt", box_.read("corpus.txt"));
  box_.write("other.txt", generated_text(3000, 2));
  for (const auto& [own, words] :
       std::vector<std::pair<Words, Words>>{{{"optimizer.lr=0.02"}, {"rank 1: optimizer.lr is 0.02", "0.01"}},
                                            {{"train.checkpoint_every=5"}, {"train.checkpoint_every"}},
                                            {{"--stop-after", "3"}, {"--stop-after is 3"}},
                                            {{"data.path=other.txt"}, {"rank 1", "other.txt"}},
                                            {{"data.path=absent.txt"}, {"rank 1", "absent.txt"}}}) {
    Process leader = start(0, 2);
    EXPECT_TRUE(ends_with(start(1, 2, kTiny + own).wait(), 2, words));
    EXPECT_TRUE(ends_with(leader.wait(), 2, words));
    EXPECT_FALSE(box_.has("run"));
  }
  Process follower = start(1, 2, kTiny + Words{"data.path=moved.txt", "run.dir=elsewhere", "data.workers=0"});
  expect_one_ranks_result(box_, start(0, 2).wait());
  EXPECT_FALSE(box_.has("elsewhere"));
}

TEST_F(Launch, GpusAreChosenAsAsked) {
  const Words brief = kTiny + Words{"train.steps=1", "--overwrite"};
  ASSERT_TRUE(ends_with(box_.run(brief + Words{"--gpus", "all"}, kDouble), 0));
  EXPECT_EQ(box_.read("rank-3"), "GPU 3, interface =lo, host ");
  ASSERT_TRUE(ends_with(box_.run(brief + Words{"--devices", "2,2"}, kDouble), 0));
  EXPECT_EQ(box_.read("rank-0") + box_.read("rank-1"),
            "GPU 2, interface =lo, host heed-rank-0GPU 2, interface =lo, host heed-rank-1");
  for (const auto& [options, word] :
       std::vector<std::pair<Words, std::string>>{{{"--gpus", "8"}, "has 4 GPUs"},
                                                  {{"--devices", "0,4"}, "has 4 GPUs"},
                                                  {{"--gpus", "0"}, "'0'"},
                                                  {{"--gpus", "two"}, "'two'"},
                                                  {{"--devices", "0,"}, "'0,'"},
                                                  {{"--devices", "0", "--gpus", "1"}, "one of them"},
                                                  {{"--gpus", "2", "--profile"}, "--profile"}}) {
    EXPECT_TRUE(ends_with(box_.run(kTiny + options, kDouble), 2, {word}));
  }
  EXPECT_TRUE(ends_with(box_.train({"--gpus", "4096"}), 2, {message("has ", gpu_count(), " GPU")}));
  EXPECT_EQ(gpus_in_use(1, 8), " (1 of 8 GPUs)");
  EXPECT_EQ(gpus_in_use(1, 1), "");
  EXPECT_EQ(gpus_in_use(16, 8), " (16 ranks)");
}

TEST_F(Launch, CompareTrainsEachRunOnTheGpus) {
  ASSERT_TRUE(ends_with(
      box_.run({"compare", "tiny.yaml", "run.seed=1,2", "train.steps=2", "--gpus", "2"}, kDouble), 0));
  int runs = 0;
  for (const auto& [name, content] : box_.files("run")) {
    if (name.ends_with("summary.json")) runs += json::parse(content).at("ranks") == 2 ? 1 : 0;
  }
  EXPECT_EQ(runs, 2);
}

}  // namespace
}  // namespace heed::test
