// Reads a run's log into curves.
#include <algorithm>
#include <cmath>

#include "data/files/find.h"
#include "train/report/report.h"

namespace heed {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kMostLogPoints = 512;

std::string rewind_text(Json& entry) {
  std::string text =
      message("Rewound from step ", entry["from_step"].dump(), " to step ", entry["step"].dump());
  for (const auto& [key, change] : entry["changes"].items()) {
    const auto side = [&values = change](const char* name) {
      return values.contains(name) && values[name].is_string() ? values[name].template get<std::string>()
                                                               : "?";
    };
    text += message("; ", key, " was ", side("before"), " and is then ", side("after"));
  }
  return text + '.';
}

// A gap in one of them, such as a skipped step's norm, leaves the other's value.
LogPoint merged(LogPoint a, const LogPoint& b) {
  a.lines += b.lines;
  for (const auto member :
       {&LogPoint::step, &LogPoint::seconds, &LogPoint::seen, &LogPoint::loss, &LogPoint::accuracy,
        &LogPoint::lr, &LogPoint::grad_norm, &LogPoint::step_ms, &LogPoint::throughput}) {
    if (std::isnan(a.*member)) a.*member = b.*member;
    if (!std::isnan(b.*member)) a.*member += (b.*member - a.*member) * b.lines / a.lines;
  }
  return a;
}

}  // namespace

void Curve::add(const LogPoint& point) {
  if (!points_.empty() && points_.back().lines < lines_per_point_) {
    points_.back() = merged(points_.back(), point);
    return;
  }
  if (points_.size() == kMostLogPoints) {
    for (size_t i = 0; i < kMostLogPoints / 2; ++i) points_[i] = merged(points_[2 * i], points_[2 * i + 1]);
    points_.resize(kMostLogPoints / 2);
    lines_per_point_ *= 2;
  }
  points_.push_back(point);
}

double Curve::at(double step, double LogPoint::*member) const {
  const auto after = std::ranges::lower_bound(points_, step, {}, &LogPoint::step);
  if (after == points_.end()) return points_.empty() ? NAN : points_.back().*member;
  if (after == points_.begin() || after->step == step) return *after.*member;
  return std::lerp(after[-1].*member, *after.*member,
                   (step - after[-1].step) / (after->step - after[-1].step));
}

Series Curve::series(std::string name, double LogPoint::*x, double LogPoint::*y) const {
  Series result = {std::move(name)};
  for (const LogPoint& point : points_) {
    result.x.push_back(point.*x);
    result.y.push_back(point.*y);
  }
  return result;
}

void History::read(const std::filesystem::path& run) {
  read_log(run / kMetricsFile, bytes_read_, [this](Json& entry, uintmax_t end) {
    bytes_read_ = end;
    if (entry["split"] == "rewind") rewinds.push_back(rewind_text(entry));
    const bool is_training = entry["split"] == "train";
    if (!is_training && entry["split"] != "validation") return true;
    for (const auto& [name, value] : entry.items()) {
      if (is_training && train.points().empty() && name.ends_with("_seen"))
        unit = name.substr(0, name.rfind('_'));
    }
    const auto number = [&](const std::string& name) {
      return entry[name].is_number() ? entry[name].get<double>() : NAN;
    };
    LogPoint point = {.step = number("step"),
                      .seconds = number("seconds"),
                      .seen = number(unit + "_seen"),
                      .loss = number("loss"),
                      .accuracy = number("accuracy"),
                      .lr = number("lr"),
                      .grad_norm = number("grad_norm"),
                      .step_ms = number("step_ms")};
    // In a log of heed 0.1, each logged step stands for those since the one before.
    if (std::isfinite(point.step_ms)) step_ms_ = point.step_ms;
    if (std::isnan(point.seconds)) point.seconds = seconds + (point.step - step_) * step_ms_ / 1000;
    step_ = point.step;
    seconds = point.seconds;
    per_step = point.seen / point.step;
    point.throughput = 1000 * per_step / point.step_ms;
    (is_training ? train : validation).add(point);
    return true;
  });
}

Series positions_in(const Json& metrics) {
  Series series;
  if (!metrics.contains("loss_by_position")) return series;
  const Json& ranges = metrics["loss_by_position"];
  double first = 1;
  for (size_t i = 0; i < ranges.at("up_to").size(); ++i) {
    const double last = ranges["up_to"].at(i);
    series.x.push_back((std::exchange(first, last + 1) + last) / 2);
    series.y.push_back(ranges.at("loss").at(i));
  }
  return series;
}

}  // namespace heed
