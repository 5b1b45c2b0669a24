// The curves in a run's metrics.jsonl, in bounded memory. Each line is read once, however often they are
// drawn.
#pragma once

#include <filesystem>

#include "train/tasks/figure.h"

namespace heed {

struct LogPoint {
  double step = 0;
  double seconds = 0;  // spent in steps so far: each logged step stands for those since the one before
  double loss = 0, lr = 0, step_ms = 0;
  double lines = 1;  // of the log, of which this is the mean
};

// Points of which neighbours are merged whenever there are too many.
class Curve {
 public:
  void add(const LogPoint& point);
  // Takes each point's seconds from where its step lies on a training curve.
  void time_by(const Curve& train);
  Series series(std::string name, double LogPoint::*x, double LogPoint::*y) const;
  // Such as tokens a second, against the step.
  Series throughput(std::string name, double per_step) const;

 private:
  std::vector<LogPoint> points_;
  double lines_per_point_ = 1;
};

class History {
 public:
  // Takes in the lines that the run has logged since the last call.
  void read(const std::filesystem::path& run);

  Curve train, validation;

 private:
  std::streamoff bytes_read_ = 0;
  double step_ = 0, seconds_ = 0;
};

}  // namespace heed
