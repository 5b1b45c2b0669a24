// Ranks that SLURM, torchrun or mpirun start.
#include <pty.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "tiny.h"
#include "train/ranks/placement.h"
#include "train/ranks/socket.h"

namespace heed::test {
namespace {

namespace fs = std::filesystem;

Placement placed(const Words& variables) {
  return find_placement([&](const char* name) {
    std::string value;
    for (const std::string& variable : variables) {
      if (variable.starts_with(message(name, '='))) value = variable.substr(variable.find('=') + 1);
    }
    return value;
  });
}

Words srun_variables(int rank, const std::string& job) {
  return {message("SLURM_PROCID=", rank),
          message("SLURM_LOCALID=", rank),
          "SLURM_NTASKS=2",
          "SLURM_STEP_NUM_TASKS=2",
          "SLURM_STEP_NUM_NODES=1",
          "SLURM_STEP_NODELIST=localhost",
          "SLURM_STEP_ID=0",
          "SLURM_JOB_ID=" + job};
}

bool is_free(int port) {
  try {
    return static_cast<bool>(Socket::listen(port, false));
  } catch (const Error&) {
    return false;
  }
}

// A value for a variable that names a job, with which the ranks meet on a port that nothing else has.
std::string job_with_free_port(const std::string& name) {
  int job = getpid();
  while (!is_free(placed(srun_variables(0, "") + Words{message(name, '=', job)}).port)) job += 1 << 22;
  return std::to_string(job);
}

class Slurm : public testing::Test {
 protected:
  Sandbox box_;
};

TEST_F(Slurm, UnderSrunEachTaskIsOneRankOnTheGpuThatItSees) {
  const std::string job = job_with_free_port("SLURM_JOB_ID");
  const auto task = [&](int rank, const char* gpus) {
    return box_.start(
        kTiny + Words{"--gpus", gpus},
        {.environment = srun_variables(rank, job) + Words{"DOUBLE_GPUS=1"}, .with_double = true});
  };
  Process refused = task(1, "8");
  EXPECT_TRUE(ends_with(task(0, "8").wait(), 2, {"--gpus is 8", "2 ranks"}));
  EXPECT_TRUE(ends_with(refused.wait(), 2));
  Process second = task(1, "2");
  expect_one_ranks_result(box_, task(0, "2").wait());
  EXPECT_TRUE(ends_with(second.wait(), 0));
  EXPECT_EQ(box_.read("rank-1"), "GPU 0, interface =lo, host ");

  const Words batch_script = {"SLURM_NTASKS=8", "SLURM_PROCID=0", "SLURM_LOCALID=0", "SLURM_JOB_ID=" + job};
  EXPECT_EQ(
      json::parse(box_.run(kTiny + Words{"--overwrite"}, {.environment = batch_script}).out).at("ranks"), 1);
}

TEST_F(Slurm, TheBatchScriptRequeuesAfterSigusr1AndOnlyThen) {
  // This srun runs one task, without its options, and sends it the signal once it trains.
  const fs::path srun = box_.write("bin/srun", R"(#!/bin/bash
while [[ $1 == -* ]]; do shift; done
"$@" &
if [[ $SIGNAL ]]; then until [[ -s run/metrics.jsonl ]]; do sleep 0.01; done; kill -"$SIGNAL" $!; fi
wait $!
)");
  for (const fs::path& program : {srun, box_.write("bin/scontrol", "#!/bin/sh\necho \"$@\" >>requests\n")})
    fs::permissions(program, fs::perms::owner_all);
  const auto submit = [&](const Words& arguments, const std::string& signal) {
    return box_.run(arguments, {.environment = {"PATH=" + srun.parent_path().string() + ":/usr/bin:/bin",
                                                "SLURM_JOB_ID=7", "SIGNAL=" + signal},
                                .launcher = {"bash", "-c", "HEED_TRAIN=$1 exec bash \"$0\" \"${@:2}\"",
                                             fs::absolute("configs/train.sbatch")}});
  };
  EXPECT_TRUE(ends_with(submit(kTiny + Words{"run.dir=short"}, ""), 0));
  EXPECT_TRUE(ends_with(submit(kTiny + Words{"lr=fast"}, ""), 2));
  EXPECT_FALSE(box_.has("requests"));
  EXPECT_TRUE(ends_with(submit(kEndless, "USR1"), 0, {"Stopped after step"}));
  EXPECT_EQ(box_.read("requests"), "requeue 7\n");
}

class RealLaunchers : public OnEachDevice {
 protected:
  void SetUp() override {
    OnEachDevice::SetUp();
    conditions_.with_double = device() == Device::cpu;
  }

  static bool is_installed(const std::string& program) {
    std::istringstream folders(process_environment("PATH"));
    for (std::string folder; std::getline(folders, folder, ':');) {
      if (access((fs::path(folder) / program).c_str(), X_OK) == 0) return true;
    }
    return false;
  }

  void launch_and_compare() const {
    expect_one_ranks_result(box_, box_.run(kTiny + Words{"--devices", "0,0"}, conditions_));
  }

  Sandbox box_{device()};
  Conditions conditions_;
};

TEST_P(RealLaunchers, Torchrun) {
  if (!is_installed("torchrun")) GTEST_SKIP() << "torchrun is not on the PATH";
  Socket store = Socket::reserve();
  while (!is_free(store.port() + 1)) store = Socket::reserve();
  conditions_.launcher = {"/usr/bin/env",
                          "torchrun",
                          "--nproc-per-node=2",
                          "--master-addr=127.0.0.1",
                          message("--master-port=", store.port()),
                          "--no-python"};
  launch_and_compare();
}

TEST_P(RealLaunchers, Mpirun) {
  if (!is_installed("mpirun")) GTEST_SKIP() << "mpirun is not on the PATH";
  conditions_.environment = {"OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
                             "OMPI_MCA_oob_tcp_if_include=lo", "HEED_JOB=" + job_with_free_port("HEED_JOB")};
  conditions_.launcher = {"mpirun", "-host", "localhost:2", "-bind-to", "none", "-n", "2"};
  launch_and_compare();
}

HEED_ON_EACH_DEVICE(RealLaunchers);

TEST(Placement, OnlyACommandTypedIntoSrunsShellIsAlone) {
  const auto ranks_under = [](pid_t task) {
    return placed(srun_variables(0, "7") + Words{"SLURM_PTY_PORT=4000", message("SLURM_TASK_PID=", task)})
        .size;
  };
  const auto ranks_under_new_session = [&](bool with_terminal) {
    int terminal = -1;
    const pid_t task = with_terminal ? forkpty(&terminal, nullptr, nullptr, nullptr) : fork();
    if (task < 0) return -1;
    if (task == 0) {
      setsid();
      raise(SIGSTOP);
      _exit(0);
    }
    waitpid(task, nullptr, WUNTRACED);
    const int ranks = ranks_under(task);
    kill(task, SIGKILL);
    waitpid(task, nullptr, 0);
    if (with_terminal) close(terminal);
    return ranks;
  };
  EXPECT_EQ(ranks_under_new_session(true), 1);
  EXPECT_EQ(ranks_under_new_session(false), 2);  // the task of an srun that was typed there
  EXPECT_EQ(ranks_under(getpid()), 2);           // the task itself, or a script, which shares its group
}

TEST(Placement, TheSizesSayWhetherALaunchSpansNodes) {
  const Words head = {"RANK=0", "WORLD_SIZE=8", "LOCAL_RANK=0", "MASTER_ADDR=localhost"};
  EXPECT_TRUE(placed(head + Words{"LOCAL_WORLD_SIZE=4"}).spans_nodes);
  EXPECT_FALSE(placed(head + Words{"LOCAL_WORLD_SIZE=8", "MASTER_ADDR=head"}).spans_nodes);
  EXPECT_FALSE(placed(head).spans_nodes);
  EXPECT_TRUE(placed(head + Words{"MASTER_ADDR=head"}).spans_nodes);
}

TEST(Placement, NcclsOwnFilesWinOverHeedsDefaults) {
  using Variables = std::map<std::string, std::string>;
  EXPECT_EQ(nccl_defaults({}, true, "#NCCL_ALGO=Tree\nNCCL_DEBUG=WARN\n"),
            (Variables{{"NCCL_ALGO", "Ring"}, {"NCCL_RUNTIME_CONNECT", "0"}, {"NCCL_SOCKET_IFNAME", "=lo"}}));
  EXPECT_EQ(nccl_defaults({}, true, "NCCL_SOCKET_IFNAME==ib0\nNCCL_ALGO=Tree"),
            (Variables{{"NCCL_RUNTIME_CONNECT", "0"}}));
  EXPECT_EQ(nccl_defaults({.spans_nodes = true}, false, "NCCL_RUNTIME_CONNECT=1"), Variables());
}

TEST(Placement, NcclsFailureUnderSrunNamesTheFlagForConfinedGpus) {
  const Placement task = placed(srun_variables(1, "7"));
  EXPECT_NE(advice_for_nccl(task, 1).find("--gres-flags=allow-task-sharing"), std::string::npos);
  EXPECT_EQ(advice_for_nccl(task, 2), "");
  EXPECT_EQ(advice_for_nccl({.size = 2, .local_size = 2}, 1), "");
}

// Nothing here opens a socket.
TEST(Placement, FollowsTheInnermostLauncher) {
  const Words srun =
      srun_variables(11, "41") + Words{"SLURM_LOCALID=3", "SLURM_STEP_NUM_TASKS=16", "SLURM_STEP_NUM_NODES=2",
                                       "SLURM_STEP_NODELIST=gpu[07-08]", "SLURM_JOB_NODELIST=gpu[06-08]"};
  const Words torchrun = {"RANK=5",           "WORLD_SIZE=8",     "LOCAL_RANK=1", "LOCAL_WORLD_SIZE=4",
                          "MASTER_ADDR=head", "MASTER_PORT=29500"};
  const Words mpirun = {"OMPI_COMM_WORLD_RANK=2", "OMPI_COMM_WORLD_SIZE=4", "OMPI_COMM_WORLD_LOCAL_RANK=0",
                        "OMPI_COMM_WORLD_LOCAL_SIZE=2", "PMIX_NAMESPACE=99"};
  const auto text = [](const Words& variables) {
    const Placement place = placed(variables);
    return message(place.rank, '/', place.size, ' ', place.local_rank, '/', place.local_size, ' ',
                   place.host);
  };
  EXPECT_EQ(text({}), "0/1 0/1 127.0.0.1");
  EXPECT_EQ(text(srun), "11/16 3/8 gpu07");
  EXPECT_EQ(text(srun + Words{"SLURM_STEP_NUM_NODES=1"}), "11/16 3/16 127.0.0.1");
  EXPECT_EQ(text(srun + torchrun), "5/8 1/4 head");
  EXPECT_EQ(text(torchrun + Words{"LOCAL_WORLD_SIZE=8"}), "5/8 1/8 127.0.0.1");
  EXPECT_EQ(text(srun + mpirun), "2/4 0/2 gpu06");
  EXPECT_EQ(text(mpirun + Words{"HEED_RENDEZVOUS=[fd00::1]:7000"}), "2/4 0/2 fd00::1");
  EXPECT_EQ(text({"PMI_RANK=1", "PMI_SIZE=2", "MPI_LOCALRANKID=1", "MPI_LOCALNRANKS=2"}),
            "1/2 1/2 127.0.0.1");
  EXPECT_EQ(placed(torchrun).port, 29501);
  EXPECT_EQ(placed(torchrun + Words{"HEED_RENDEZVOUS=head:7000"}).port, 7000);
  EXPECT_EQ(placed(srun).port, placed(srun + Words{"SLURM_PROCID=0"}).port);
  EXPECT_NE(placed(srun).port, placed(srun + Words{"SLURM_STEP_ID=1"}).port);
  EXPECT_NE(placed(srun).job, placed(srun + Words{"SLURM_JOB_ID=42"}).job);

  EXPECT_TRUE(is_refused([&] { placed(mpirun); }, {"HEED_RENDEZVOUS"}));
  for (const char* wrong :
       {"RANK=8", "RANK=-1", "WORLD_SIZE=two", "MASTER_PORT=70000", "HEED_RENDEZVOUS=head",
        "HEED_RENDEZVOUS=7000", "HEED_RENDEZVOUS=:1", "HEED_RENDEZVOUS=head:0"}) {
    const std::string setting = wrong;
    EXPECT_TRUE(
        is_refused([&] { placed(torchrun + Words{setting}); }, {setting.substr(0, setting.find('='))}));
  }
  for (const auto& [list, first] : std::map<std::string, std::string>{{"a", "a"},
                                                                      {"n1,n2", "n1"},
                                                                      {"gpu-a[003-5,9],b1", "gpu-a003"},
                                                                      {"n[7,9]", "n7"},
                                                                      {"r[1-2]n[08-11]-ib,x", "r1n08-ib"},
                                                                      {"login-1,n[1-4]", "login-1"},
                                                                      {"", ""}}) {
    EXPECT_EQ(first_node(list), first);
  }
}

}  // namespace
}  // namespace heed::test
