// Runs the real `train` program, as a user would, in a folder of its own.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <nlohmann/json.hpp>

#include "support/devices.h"
#include "support/scratch.h"

namespace heed::test {

using Words = std::vector<std::string>;
using nlohmann::json;

Words operator+(Words first, const Words& second);

struct Outcome {
  int status = 0;  // -N if signal N killed it
  std::string out, err;
  int64_t peak_kilobytes = 0;  // resident
};

// Passes if the status is `status` and standard error holds every one of `words`.
testing::AssertionResult ends_with(const Outcome& outcome, int status, const Words& words = {});

struct Conditions {
  rlim_t file_size_limit = RLIM_INFINITY;
  int broken_stream = -1;  // this descriptor is a pipe that nobody reads
  Words environment;       // each as NAME=value
  Words launcher;          // the words before the program, whose path comes first
  std::string program = "train";
  bool with_double = false;  // runs tests/double/train.cpp, whose ranks need no GPU
};

class Process {
 public:
  Process(const std::filesystem::path& folder, Words arguments, const Conditions& conditions);
  ~Process();  // kills it if it still runs
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;

  void signal(int number) const;
  bool is_running() const;
  Outcome wait();

 private:
  pid_t id_ = 0;
  Scratch streams_;
};

// Holds corpus.txt and tiny.yaml, which trains 20 steps into run/, logging each one.
class Sandbox : public Scratch {
 public:
  explicit Sandbox(Device device = Device::cpu);

  Process start(const Words& arguments, const Conditions& conditions = {}) const;
  Outcome run(const Words& arguments, const Conditions& conditions = {}) const;
  Outcome train(const Words& arguments = {}) const { return run(Words{"tiny.yaml"} + arguments); }
  // What a command that must succeed prints.
  json result(const Words& arguments) const;

  bool has(const std::string& name) const { return exists(path() / name); }
  json read_json(const std::string& name) const { return json::parse(read(name)); }
  // Replaces a file of a checkpoint, and its size and checksum in the manifest.
  void forge(const std::string& checkpoint, const std::string& name, const std::string& content) const;
  // Everything under a folder, by relative name.
  std::map<std::string, std::string> files(const std::string& folder = "") const;

  // The whole lines of a run's log, without their timings.
  std::vector<json> log(const std::string& run = "run") const;
  std::vector<double> column(const std::string& run, const std::string& split, const std::string& name) const;
  int64_t saved_step(const std::string& checkpoint = "run/last") const;
  void wait_for_step(const Process& process, int64_t step) const;

  // Passes if the runs have the same log, weights, optimizer state and best checkpoint, bit for bit.
  testing::AssertionResult are_identical(const std::string& run, const std::string& other) const;
  // Passes if the runs have logged the same, with each number within 1e-4, or that share of a larger one.
  testing::AssertionResult are_alike(const std::string& run, const std::string& other) const;

  // Starts `train` on several ranks: on the CPU with the double, or with NCCL and all on the first GPU.
  Process start_ranks(int ranks, const Words& arguments, Conditions conditions = {}) const;
  // Trains a config on one rank and on several, into one/ and several/, and passes if the two are alike.
  testing::AssertionResult is_alike_on_ranks(const Words& arguments, int ranks = 2) const;

 private:
  Device device_;
};

// Seeded lower-case words, in which a model can find something to learn.
std::string generated_text(size_t bytes, unsigned seed = 1);

}  // namespace heed::test
