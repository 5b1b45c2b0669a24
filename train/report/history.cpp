#include "train/report/history.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <nlohmann/json.hpp>

#include "data/files/json.h"

namespace heed {
namespace {

constexpr size_t kMostPoints = 512;

LogPoint merged(LogPoint a, const LogPoint& b) {
  a.lines += b.lines;
  for (const auto member :
       {&LogPoint::step, &LogPoint::seconds, &LogPoint::loss, &LogPoint::lr, &LogPoint::step_ms}) {
    a.*member += (b.*member - a.*member) * b.lines / a.lines;
  }
  return a;
}

}  // namespace

void Curve::add(const LogPoint& point) {
  if (!points_.empty() && points_.back().lines < lines_per_point_) {
    points_.back() = merged(points_.back(), point);
    return;
  }
  if (points_.size() == kMostPoints) {
    for (size_t i = 0; i < kMostPoints / 2; ++i) points_[i] = merged(points_[2 * i], points_[2 * i + 1]);
    points_.resize(kMostPoints / 2);
    lines_per_point_ *= 2;
  }
  points_.push_back(point);
}

void Curve::time_by(const Curve& train) {
  if (train.points_.empty()) return;
  for (LogPoint& point : points_) {
    const auto after = std::ranges::lower_bound(train.points_, point.step, {}, &LogPoint::step);
    const LogPoint before = after == train.points_.begin() ? LogPoint{} : after[-1];
    const double pace = after == train.points_.end()
                            ? before.step_ms / 1000
                            : (after->seconds - before.seconds) / (after->step - before.step);
    point.seconds = before.seconds + pace * (point.step - before.step);
  }
}

Series Curve::series(std::string name, double LogPoint::*x, double LogPoint::*y) const {
  Series result = {std::move(name)};
  for (const LogPoint& point : points_) {
    result.x.push_back(point.*x);
    result.y.push_back(point.*y);
  }
  return result;
}

Series Curve::throughput(std::string name, double per_step) const {
  Series result = series(std::move(name), &LogPoint::step, &LogPoint::step_ms);
  for (double& value : result.y) value = 1000 * per_step / value;
  return result;
}

void History::read(const std::filesystem::path& run) {
  std::ifstream in(run / "metrics.jsonl", std::ios::binary);
  in.seekg(bytes_read_);
  for (std::string line; std::getline(in, line) && !in.eof();) {
    bytes_read_ += std::ssize(line) + 1;
    auto entry = stored_json(line);
    if (!entry.is_object() || !entry["step"].is_number()) continue;
    const auto number = [&](const char* name) {
      return entry[name].is_number() ? entry[name].get<double>() : NAN;
    };
    LogPoint point = {
        .step = number("step"), .loss = number("loss"), .lr = number("lr"), .step_ms = number("step_ms")};
    if (std::isfinite(point.step_ms)) {
      seconds_ += (point.step - step_) * point.step_ms / 1000;
      step_ = point.step;
    }
    point.seconds = seconds_;
    if (entry["split"] == "train") train.add(point);
    if (entry["split"] == "validation") validation.add(point);
  }
  validation.time_by(train);
}

}  // namespace heed
