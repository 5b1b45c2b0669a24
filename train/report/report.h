// What heed shows of a run: its curves, its report.html and its profile.
#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <string>

#include "train/run/folder.h"
#include "train/step/hardware.h"
#include "train/tasks/figure.h"
#include "train/tasks/task.h"

namespace heed {

struct LogPoint {
  double step = 0;
  double seconds = 0;  // spent in steps so far
  double seen = 0;     // of the task's unit
  double loss = 0, accuracy = 0, lr = 0, grad_norm = 0, step_ms = 0, throughput = 0;
  double lines = 1;  // of the log, of which this is the mean
};

// Points of which neighbours are merged whenever there are too many.
class Curve {
 public:
  void add(const LogPoint& point);
  const std::vector<LogPoint>& points() const { return points_; }
  // Between two points it is interpolated, and beyond them it is the nearest one's.
  double at(double step, double LogPoint::*member) const;
  Series series(std::string name, double LogPoint::*x, double LogPoint::*y) const;

 private:
  std::vector<LogPoint> points_;
  double lines_per_point_ = 1;
};

// The curves in a run's metrics.jsonl, in bounded memory. Each line is read only once.
class History {
 public:
  // Takes in the lines that the run has logged since the last call.
  void read(const std::filesystem::path& run);

  Curve train, validation;
  std::vector<std::string> rewinds;  // a sentence for each that changed something
  std::string unit;                  // such as tokens; empty for a log of heed 0.1, which has not counted
  double per_step = NAN;             // of that unit
  double seconds = 0;

 private:
  uintmax_t bytes_read_ = 0;
  double step_ = 0, step_ms_ = 0;
};

// The loss_by_position of a task's metrics, at the middle of each range. Empty if they have none.
Series positions_in(const nlohmann::ordered_json& metrics);

// A run's report.html. It only reads the run, and whatever goes wrong in it is a warning. All that it is
// given must outlive it.
class RunReport {
 public:
  RunReport(const Snapshot& run, const Hardware& hardware, Engine& engine, RunFolder& folder)
      : run_(run), hardware_(hardware), engine_(engine), folder_(folder) {}

  // Writes the page, with the view of the model that it had before.
  void write();
  // Writes the page after a validation or a save. The view is drawn anew only as often as keeps it cheap.
  void update(const Evaluation& validation);
  // The engine must hold the best weights.
  void finish(const Evaluation& validation, const nlohmann::ordered_json& test);

 private:
  using Clock = std::chrono::steady_clock;

  void draw_view(const std::string& of, const Evaluation& validation);
  void attempt(const std::function<void()>& work);

  Snapshot run_;
  const Hardware& hardware_;
  Engine& engine_;
  RunFolder& folder_;
  History history_;
  nlohmann::ordered_json test_;
  std::string opening_, view_;
  Clock::time_point next_view_;
  bool has_warned_ = false;
};

// Trains a new model for a few steps, and returns a table of where a step's time and memory go.
std::string profile_step(const Config& config, const Hardware& hardware, const Task& task);

}  // namespace heed
