#include "train/commands/sandbox.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <random>
#include <thread>

#include "data/files/output_file.h"

namespace heed::test {
namespace {

namespace fs = std::filesystem;

constexpr unsigned kSecondsUntilHung = 300;

}  // namespace

Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

testing::AssertionResult ends_with(const Outcome& outcome, int status, const Words& words) {
  if (outcome.status != status) {
    return testing::AssertionFailure() << "status " << outcome.status << ", not " << status << ":\n"
                                       << outcome.err;
  }
  for (const std::string& word : words) {
    if (outcome.err.find(word) == std::string::npos) {
      return testing::AssertionFailure() << "'" << word << "' is not in:\n" << outcome.err;
    }
  }
  return testing::AssertionSuccess();
}

Process::Process(const fs::path& folder, Words arguments, const Conditions& conditions) {
  arguments.insert(arguments.begin(),
                   fs::read_symlink("/proc/self/exe")
                       .replace_filename(conditions.with_double ? "train_double" : conditions.program));
  arguments = conditions.launcher + arguments;
  if (!conditions.environment.empty()) arguments = Words{"/usr/bin/env"} + conditions.environment + arguments;
  std::vector<char*> argv;
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);
  const std::string out = streams_.path() / "out", err = streams_.path() / "err";

  id_ = fork();
  if (id_ < 0) throw Error("cannot fork");
  if (id_ > 0) return;
  dup2(creat(out.c_str(), 0600), STDOUT_FILENO);
  dup2(creat(err.c_str(), 0600), STDERR_FILENO);
  if (std::array<int, 2> ends{}; conditions.broken_stream >= 0 && pipe(ends.data()) == 0) {
    dup2(ends[1], conditions.broken_stream);
    close(ends[0]);
  }
  const rlimit limit = {conditions.file_size_limit, conditions.file_size_limit};
  if (conditions.file_size_limit != RLIM_INFINITY) setrlimit(RLIMIT_FSIZE, &limit);
  alarm(kSecondsUntilHung);
  if (chdir(folder.c_str()) == 0) execv(argv[0], argv.data());
  _exit(127);
}

Process::~Process() {
  if (id_ == 0) return;
  signal(SIGKILL);
  waitpid(id_, nullptr, 0);
}

void Process::signal(int number) const {
  if (id_ != 0) kill(id_, number);
}

bool Process::is_running() const {
  siginfo_t info = {};
  return waitid(P_PID, id_, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid == 0;
}

Outcome Process::wait() {
  int status = 0;
  rusage usage = {};
  wait4(std::exchange(id_, 0), &status, 0, &usage);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), streams_.read("out"),
          streams_.read("err"), usage.ru_maxrss};
}

Sandbox::Sandbox(Device device) : device_(device) {
  write("corpus.txt", generated_text(3000));
  write("tiny.yaml",
        message("run: {dir: run, deterministic: true, precision: fp32, device: ", device, "}", R"(
data: {path: corpus.txt, context: 16, workers: 1}
model: {layers: 1, width: 16, heads: 2, dropout: 0.1}
optimizer: {lr: 0.01, warmup: 4}
train: {steps: 20, batch: 4, validate_every: 6, checkpoint_every: 4, log_every: 1}
predict: {tokens: 8}
)"));
}

Process Sandbox::start(const Words& arguments, const Conditions& conditions) const {
  return {path(), arguments, conditions};
}

Outcome Sandbox::run(const Words& arguments, const Conditions& conditions) const {
  return start(arguments, conditions).wait();
}

json Sandbox::result(const Words& arguments) const {
  const Outcome outcome = run(arguments);
  if (outcome.status != 0)
    throw Error(message(arguments, " ended with ", outcome.status, ":\n", outcome.err));
  return json::parse(outcome.out);
}

void Sandbox::forge(const std::string& checkpoint, const std::string& name,
                    const std::string& content) const {
  json manifest = read_json(checkpoint + "/checkpoint.json");
  manifest["files"][name] = {{"bytes", content.size()}, {"crc32", checksum(content)}};
  write(checkpoint + "/checkpoint.json", manifest.dump());
  write(checkpoint + '/' + name, content);
}

std::map<std::string, std::string> Sandbox::files(const std::string& folder) const {
  std::map<std::string, std::string> result;
  for (const auto& entry : fs::recursive_directory_iterator(path() / folder)) {
    result[relative(entry.path(), path() / folder)] = entry.is_directory() ? "" : read(entry.path());
  }
  return result;
}

std::vector<json> Sandbox::log(const std::string& run) const {
  std::ifstream in(path() / run / "metrics.jsonl");
  std::vector<json> lines;
  for (std::string line; std::getline(in, line) && !in.eof();) {
    lines.push_back(json::parse(line));
    for (const char* timing : {"step_ms", "seconds"}) lines.back().erase(timing);
  }
  return lines;
}

std::vector<double> Sandbox::column(const std::string& run, const std::string& split,
                                    const std::string& name) const {
  std::vector<double> values;
  for (const json& line : log(run)) {
    if (line.at("split") == split) values.push_back(line.at(name));
  }
  return values;
}

int64_t Sandbox::saved_step(const std::string& checkpoint) const {
  return read_json(checkpoint + "/state.json").at("step");
}

void Sandbox::wait_for_step(const Process& process, int64_t step) const {
  while (read("run/metrics.jsonl").find(message("{\"step\":", step, ",")) == std::string::npos) {
    if (!process.is_running()) throw Error(message("the run ended before step ", step));
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

testing::AssertionResult Sandbox::are_identical(const std::string& run, const std::string& other) const {
  if (log(run).empty() || log(run) != log(other)) {
    return testing::AssertionFailure() << "the logs differ: " << json::diff(log(run), log(other));
  }
  for (const char* file :
       {"/last/model.safetensors", "/last/optimizer.safetensors", "/best/model.safetensors"}) {
    if (!has(run + file) || read(run + file) != read(other + file)) {
      return testing::AssertionFailure() << file << " is missing or differs";
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult Sandbox::are_alike(const std::string& run, const std::string& other) const {
  const json first = json(log(run)).flatten(), second = json(log(other)).flatten();
  if (log(run).empty() || first.size() != second.size())
    return testing::AssertionFailure()
           << "the logs have " << first.size() << " and " << second.size() << " values";
  for (const auto& [place, a] : first.items()) {
    const json b = second.value(place, json());
    const bool is_alike =
        a.is_number_float() && b.is_number()
            ? std::abs(a.get<double>() - b.get<double>()) <= 1e-4 * std::max(1.0, std::abs(a.get<double>()))
            : a == b;
    if (!is_alike)
      return testing::AssertionFailure()
             << place << " is " << a << " in " << run << " and " << b << " in " << other;
  }
  return testing::AssertionSuccess();
}

Process Sandbox::start_ranks(int ranks, const Words& arguments, Conditions conditions) const {
  std::string devices = "0";
  for (int rank = 1; rank < ranks; ++rank) devices += ",0";
  conditions.with_double = device_ == Device::cpu;
  return start(arguments + Words{"--devices", devices, message("run.device=", device_)}, conditions);
}

testing::AssertionResult Sandbox::is_alike_on_ranks(const Words& arguments, int ranks) const {
  for (const auto& [count, folder] : {std::pair(1, "run.dir=one"), std::pair(ranks, "run.dir=several")}) {
    const Outcome outcome =
        start_ranks(count, arguments + Words{folder, "run.precision=fp32", "--overwrite"}).wait();
    if (outcome.status != 0 || outcome.err.find("weights differ") != std::string::npos)
      return testing::AssertionFailure() << count << " ranks ended with " << outcome.status << ":\n"
                                         << outcome.err;
  }
  return are_alike("one", "several");
}

std::string generated_text(size_t bytes, unsigned seed) {
  const Words words = {"the ", "heron ", "waits ", "by ", "a ", "slow ", "river ", "and ", "fish ", "pass\n"};
  std::mt19937 generator(seed);
  std::string text;
  while (text.size() < bytes) text += words[generator() % words.size()];
  return text.substr(0, bytes);
}

}  // namespace heed::test
