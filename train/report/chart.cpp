// Charts as SVG. Each holds its legend and its own colours, so that it serves in a page and as a file.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "core/log.h"
#include "core/portable.h"
#include "core/text.h"
#include "train/report/page.h"

namespace heed {
namespace {

constexpr int64_t kMostPoints = 512;        // of one series
constexpr int64_t kMostLatePoints = 64;     // of one whose noise would hide the differences
constexpr int64_t kMostChartPoints = 8192;  // of all in a chart
constexpr size_t kLongestLabel = 400;
constexpr double kChartWidth = 460, kPlotTop = 10, kPlotBottom = 204, kFontSize = 12, kLineHeight = 16;
constexpr std::array kColours = {"#3a86e0", "#e8792b", "#1fa374", "#d6569d",
                                 "#9170e0", "#b59a12", "#e04b4b", "#7d8a96"};
constexpr std::array kDashes = {"none", "6 4", "0.5 4", "8 4 0.5 4"};

// The reader's font is not known, so this is what a wide one takes.
double width_of(char32_t character) {
  const auto is_in = [&](std::u32string_view set) { return set.find(character) != set.npos; };
  if (character >= 0x2190) return 1.3 * kFontSize;
  if (character >= 0x80 || is_in(U"MWmw@%")) return 1.05 * kFontSize;
  if (is_in(U" .,:;'!|()[]/\\-fijlrtIJ")) return 0.42 * kFontSize;
  return (character >= 'a' || is_digit(static_cast<char>(character)) ? 0.65 : 0.84) * kFontSize;
}

struct TextLine {
  std::string text;
  double width = 0;
};

// Breaks after a space in the last part of a line, and else anywhere, as many labels are keys and paths.
std::vector<TextLine> wrapped(const std::string& label, double room) {
  const std::string text =
      printable(cut_short(label, kLongestLabel)) + (label.size() > kLongestLabel ? "…" : "");
  std::vector<TextLine> lines(1);
  for (std::string_view rest = text; !rest.empty(); rest.remove_prefix(decode_utf8(rest).bytes)) {
    char32_t character = decode_utf8(rest).character;
    if (character == 0xFFFE || character == 0xFFFF) character = kReplacementCharacter;  // XML has neither
    const bool starts_word = lines.back().text.ends_with(' ') && lines.back().width > room / 2;
    double needed = width_of(character);
    for (size_t i = 1; starts_word && i < rest.size() && rest[i] != ' '; ++i)
      needed += width_of(static_cast<uint8_t>(rest[i]));
    if (lines.back().width + needed > room) lines.emplace_back();
    append_utf8(lines.back().text, character);
    lines.back().width += width_of(character);
  }
  return lines;
}

double width_of(const std::string& label) { return wrapped(label, INFINITY)[0].width; }

std::string text_at(double x, double y, const std::string& text, const char* anchor = "start") {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor,
                     html_text(text));
}

std::string turned_text_at(double x, double y, const std::string& text, const char* anchor) {
  return fmt::format(R"svg(<g transform="translate({:.1f},{:.1f}) rotate(-90)">{}</g>)svg", x, y,
                     text_at(0, 0, text, anchor));
}

// Maps values to pixels.
struct Axis {
  double first_pixel = 0, last_pixel = 0;
  double low = INFINITY, high = -INFINITY;
  bool is_log = false;

  void include(double value) {
    if (!std::isfinite(value)) return;
    low = std::min(low, value);
    high = std::max(high, value);
  }

  // Chooses the scale, and gives room to a single value, or to none.
  void settle(bool wants_log) {
    if (low > high) low = high = 0;
    is_log = wants_log && low > 1e-30 && high >= 3 * low;
    if (high - low > std::max(1e-30, std::abs(high) * 1e-5)) return;
    const double margin = std::abs(high) > 1e-30 ? std::abs(high) / 10 : 1;
    low -= margin;
    high += margin;
  }

  double at(double value) const {
    return std::lerp(first_pixel, last_pixel,
                     is_log ? std::log(value / low) / std::log(high / low) : (value - low) / (high - low));
  }

  // Up to seven round values.
  std::vector<double> ticks() const {
    std::vector<double> values;
    if (is_log && high >= 10 * low) {
      const double decades = std::log10(high / low);
      const int stride = static_cast<int>(std::ceil(decades / 6));
      for (int power = static_cast<int>(std::floor(std::log10(low))); std::pow(10, power) <= high;
           power += stride) {
        for (const double digit : {1, 2, 5}) {
          const double value = digit * std::pow(10, power);
          if (value >= low && value <= high && (digit == 1 || decades <= 2.3)) values.push_back(value);
        }
      }
      return values;
    }
    const double least = (high - low) / 6, power = std::pow(10, std::floor(std::log10(least)));
    const double step = power * (least > 5 * power ? 10 : least > 2 * power ? 5 : least > power ? 2 : 1);
    for (int i = 0; i < 7 && (std::ceil(low / step) + i) * step <= high; ++i)
      values.push_back((std::ceil(low / step) + i) * step + 0.0);
    return values;
  }
};

// The labels of an axis share one suffix, and on a linear one their decimals.
std::vector<std::string> tick_texts(const std::vector<double>& ticks, bool are_even) {
  double largest = 0;
  for (const double tick : ticks) largest = std::max(largest, std::abs(tick));
  std::vector<std::string> texts;
  for (const double tick : ticks) {
    const double size = are_even ? largest : std::abs(tick);
    const int thousands =
        largest >= 1e4 && size >= 1e3 && size < 1e15 ? static_cast<int>(std::log10(size)) / 3 : 0;
    const double unit = std::pow(1000, thousands), step = ticks.size() > 1 ? ticks[1] - ticks[0] : 1;
    const int decimals = std::max(0, static_cast<int>(std::ceil(-std::log10(step / unit) - 1e-3)));
    const bool is_fixed = are_even && ticks.size() > 1 && decimals <= 5 && size < 1e15;
    texts.push_back(
        (is_fixed ? fmt::format("{:.{}f}", tick / unit, decimals) : fmt::format("{:g}", tick / unit)) +
        std::array{"", "k", "M", "B", "T"}.at(thousands));
  }
  return texts;
}

// Each run of points becomes its mean.
Series thinned(const Series& series, size_t most) {
  const size_t count = std::min(series.x.size(), series.y.size()), run = (count + most - 1) / most;
  const auto thin = [&](const std::vector<double>& values) {
    std::vector<double> means;
    for (size_t first = 0; first < count && values.size() >= count; first += run) {
      double sum = 0, finite = 0;
      for (size_t i = first; i < std::min(first + run, count); ++i) {
        if (!std::isfinite(series.x[i] + series.y[i])) continue;
        sum += values[i];
        ++finite;
      }
      means.push_back(sum / finite);
    }
    return means;
  };
  const bool has_band = series.low.size() == series.high.size();
  return {series.name, thin(series.x), thin(series.y), has_band ? thin(series.low) : std::vector<double>(),
          has_band ? thin(series.high) : std::vector<double>()};
}

std::string point_at(double x, double y) { return fmt::format("{:.1f},{:.1f} ", x, y); }

// Where the line from the point before `i` meets the chart's top, or nothing.
std::string crossing(const std::vector<double>& xs, const std::vector<double>& ys, size_t i, const Axis& x,
                     const Axis& y) {
  if (i == 0 || !std::isfinite(ys[i - 1]) || (ys[i] <= y.high) == (ys[i - 1] <= y.high)) return "";
  const double before = y.at(ys[i - 1]), share = (kPlotTop - before) / (y.at(ys[i]) - before);
  return point_at(std::lerp(x.at(xs[i - 1]), x.at(xs[i]), share), kPlotTop);
}

// It leaves the chart at the top. Each stretch starts with a line of length 0, so that a lone point shows.
std::string path_of(const Series& series, const Axis& x, const Axis& y, bool only_dots) {
  std::string path;
  for (size_t i = 0; i < series.y.size(); ++i) {
    if (!std::isfinite(series.y[i])) continue;
    const bool is_inside = series.y[i] <= y.high;
    const bool goes_on = !only_dots && i > 0 && std::isfinite(series.y[i - 1]);
    const std::string top = goes_on ? crossing(series.x, series.y, i, x, y) : "";
    path += is_inside && !top.empty() ? 'M' + top : top;
    const std::string point = point_at(x.at(series.x[i]), y.at(series.y[i]));
    if (is_inside) path += goes_on ? point : message('M', point, point);
  }
  return path;
}

// A polygon for each stretch without a gap.
std::string band_of(const Series& series, const Axis& x, const Axis& y) {
  std::string path, upper, lower;
  for (size_t i = 0; i <= series.low.size(); ++i) {
    if (i < series.low.size() && std::isfinite(series.low[i] + series.high[i])) {
      const auto point = [&](double value) {
        return point_at(x.at(series.x[i]), y.at(std::min(value, y.high)));
      };
      upper += crossing(series.x, series.high, i, x, y) + point(series.high[i]);
      lower.insert(0, point(series.low[i]) + crossing(series.x, series.low, i, x, y));
    } else if (!upper.empty()) {
      path += message('M', upper, lower, 'Z');
      upper = lower = "";
    }
  }
  return path;
}

class Chart {
 public:
  explicit Chart(const Lines& lines) : lines_(lines) {
    const int64_t most = std::min(lines.late && lines.series.size() > 2 ? kMostLatePoints : kMostPoints,
                                  ceil_div(kMostChartPoints, std::max<int64_t>(std::ssize(lines.series), 1)));
    for (const Series& series : lines.series) series_.push_back(thinned(series, most));
    find_ranges();
    draw_axes();
    draw_series();
    draw_legend();
  }

  std::string svg(const std::string& attributes, const std::string& first) const {
    return fmt::format(R"(<svg {}viewBox="0 0 {} {}" role="img" fill="#3d444d" font-size="{}">{}{}</svg>)",
                       attributes, kChartWidth, height(), kFontSize, first, body_);
  }
  double height() const { return baseline_ + 6; }

 private:
  void find_ranges() {
    double top = -INFINITY;  // of what is to be seen
    for (const Series& series : series_) {
      Axis own_x, all, late;
      for (const double x : series.x) own_x.include(x);
      for (const std::vector<double>* values : {&series.y, &series.low, &series.high}) {
        for (size_t i = 0; i < values->size(); ++i) {
          all.include((*values)[i]);
          if (!lines_.late || series.x[i] >= own_x.high / 4) late.include((*values)[i]);
        }
      }
      for (const double x : {own_x.low, own_x.high}) x_.include(x);
      for (const double y : {all.low, all.high}) y_.include(y);
      if (all.high <= lines_.runaway) {
        top = std::max(top, late.high);
      } else {
        runaways_ += (runaways_.empty() ? "Cut off at the top: " : "; ") + series.name;
      }
    }
    if (top > y_.low) {
      y_.high = top;
    } else {
      runaways_.clear();
    }
    x_.settle(lines_.log_x);
    y_.settle(lines_.log_y);
  }

  // A chart of dots has a tick at each x value, if there are few.
  std::vector<double> ticks_of_dots() const {
    std::set<double> values;
    for (const Series& series : series_)
      std::ranges::copy_if(series.x, std::inserter(values, values.end()),
                           [](double x) { return std::isfinite(x); });
    return lines_.dots && values.size() <= 8 ? std::vector(values.begin(), values.end())
                                             : std::vector<double>();
  }

  std::pair<std::vector<double>, std::vector<std::string>> named_ticks() const {
    std::pair<std::vector<double>, std::vector<std::string>> ticks;
    for (const double share : {0.1, 0.55, 1.0}) {
      const double x = std::floor(std::lerp(x_.low, x_.high, share));
      if (x < x_.low || x < 0 || x >= static_cast<double>(lines_.x_names.size())) continue;
      ticks.first.push_back(x);
      ticks.second.push_back(lines_.x_names[static_cast<size_t>(x)]);
    }
    return ticks;
  }

  void draw_axes() {
    const std::vector<double> dots = ticks_of_dots(), ys = y_.ticks();
    std::vector<double> xs = dots.empty() ? x_.ticks() : dots;
    const auto is_even = [](const Axis& axis) { return !axis.is_log || axis.high < 10 * axis.low; };
    std::vector<std::string> x_texts = tick_texts(xs, dots.empty() && is_even(x_));
    if (!lines_.x_names.empty()) std::tie(xs, x_texts) = named_ticks();
    const std::vector<std::string> y_texts = tick_texts(ys, is_even(y_));
    double left = 0;
    if (!lines_.y_label.empty()) {
      const std::string label = lines_.y_label + (y_.is_log ? " (log scale)" : "");
      for (const TextLine& line : wrapped(label, kPlotBottom + kPlotTop))
        body_ += turned_text_at((left += kLineHeight) - 4, (kPlotTop + kPlotBottom) / 2, line.text, "middle");
    }
    double widest = 0;
    for (const std::string& text : y_texts) widest = std::max(widest, width_of(text));
    x_.first_pixel = std::max(58.0, left + widest + 10);
    x_.last_pixel = kChartWidth - std::max(16.0, x_texts.empty() ? 0 : width_of(x_texts.back()) / 2);
    y_.first_pixel = kPlotBottom;
    y_.last_pixel = kPlotTop;

    std::string rules;
    for (size_t i = 0; i < ys.size(); ++i) {
      rules += fmt::format("M{}H{:.1f}", point_at(x_.first_pixel, y_.at(ys[i])), x_.last_pixel);
      body_ += text_at(x_.first_pixel - 6, y_.at(ys[i]) + 4, y_texts[i], "end");
    }
    double taken = -INFINITY;
    for (size_t i = 0; i < xs.size(); ++i) {
      rules += fmt::format("M{}V{}", point_at(x_.at(xs[i]), kPlotTop), kPlotBottom + 4);
      if (x_.at(xs[i]) - width_of(x_texts[i]) / 2 < taken) continue;
      body_ += text_at(x_.at(xs[i]), baseline_, x_texts[i], "middle");
      taken = x_.at(xs[i]) + width_of(x_texts[i]) / 2 + 2;
    }
    body_ += fmt::format(R"(<path class="rule" stroke="#dfe3e8" d="{}"/>)", rules);
    const std::string label = lines_.x_label + (x_.is_log ? " (log scale)" : "");
    for (const TextLine& line : wrapped(label, x_.last_pixel - x_.first_pixel))
      body_ += text_at((x_.first_pixel + x_.last_pixel) / 2, baseline_ += kLineHeight, line.text, "middle");
  }

  // Series of one name share their style.
  size_t style_of(const std::string& name) {
    if (std::ranges::count(names_, name) == 0) names_.push_back(name);
    return std::ranges::find(names_, name) - names_.begin();
  }

  static std::string stroke(size_t style, const std::string& path, bool as_dots, const std::string& title) {
    return fmt::format(
        R"(<path fill="none" stroke="{}" stroke-width="{}" stroke-dasharray="{}" stroke-linecap="round" )"
        R"(stroke-linejoin="round" d="{}"><title>{}</title></path>)",
        kColours.at(style % kColours.size()), as_dots ? 6 : 1.7,
        kDashes.at(as_dots ? 0 : style / kColours.size() % kDashes.size()), path,
        html_text(wrapped(title, INFINITY)[0].text));
  }

  void draw_series() {
    std::string curves;  // above all bands
    for (const Series& series : series_) {
      const size_t style = style_of(series.name);
      if (!series.low.empty()) {
        body_ += fmt::format(R"(<path fill="{}" fill-opacity="0.2" d="{}"/>)",
                             kColours.at(style % kColours.size()), band_of(series, x_, y_));
      }
      if (series.y.size() > 1) curves += stroke(style, path_of(series, x_, y_, false), false, series.name);
      if (series.y.size() == 1 || lines_.dots)
        curves += stroke(style, path_of(series, x_, y_, true), true, series.name);
    }
    body_ += curves;
  }

  void draw_legend() {
    constexpr double kMargin = 2, kSwatch = 30, kGap = 12;
    double x = INFINITY;
    baseline_ += 2;
    for (size_t style = 0; style < names_.size(); ++style) {
      if (names_[style].empty()) continue;
      const std::vector<TextLine> label = wrapped(names_[style], kChartWidth - kSwatch - 2 * kMargin);
      if (label.size() > 1 || x + kSwatch + label[0].width > kChartWidth) {
        x = kMargin;
        baseline_ += kLineHeight;
      }
      body_ +=
          stroke(style, fmt::format("M{}h{}", point_at(x, baseline_ - 4), kSwatch - 6), false, names_[style]);
      for (size_t i = 0; i < label.size(); ++i)
        body_ += text_at(x + kSwatch, baseline_ += i > 0 ? kLineHeight : 0, label[i].text);
      x = label.size() > 1 ? INFINITY : x + kSwatch + label[0].width + kGap;
    }
    if (runaways_.empty()) return;
    for (const TextLine& line : wrapped(runaways_, kChartWidth - 2 * kMargin))
      body_ += text_at(kMargin, baseline_ += kLineHeight, line.text);
  }

  const Lines& lines_;
  std::vector<Series> series_;
  Axis x_, y_;
  std::vector<std::string> names_;
  std::string runaways_, body_;
  double baseline_ = kPlotBottom + 17;  // of the lowest text so far
};

// White space is made visible.
std::string token_label(const std::string& token) {
  constexpr size_t kLongestToken = 24;
  std::string label;
  for (const char c : cut_short(token, kLongestToken))
    label += c == ' ' ? "·" : c == '\n' ? "\\n" : c == '\t' ? "\\t" : std::string(1, c);
  return wrapped(label + (token.size() > kLongestToken ? "…" : ""), INFINITY)[0].text;
}

}  // namespace

std::string draw(const Lines& lines) { return Chart(lines).svg("", ""); }

std::string svg_file(const Lines& lines) {
  const Chart chart(lines);
  return chart.svg(
             fmt::format(R"({} width="{}" height="{}" font-family="Helvetica, Arial, sans-serif" )",
                         kSvgSignature.substr(std::string_view("<svg ").size()), kChartWidth, chart.height()),
             R"(<rect width="100%" height="100%" fill="#fff"/>)") +
         '\n';
}

std::string draw_token_cells(const std::vector<std::string>& tokens, const std::vector<double>& shades) {
  constexpr double kCell = 13;
  constexpr int kLevels = 16;
  const size_t count = tokens.size();
  double widest = 0;
  for (const std::string& token : tokens) widest = std::max(widest, width_of(token_label(token)));
  const double margin = widest + 5, side = kCell * static_cast<double>(count);
  std::array<std::string, kLevels + 1> cells;
  std::string svg;
  for (size_t i = 0; i < count; ++i) {
    const double baseline = kCell * static_cast<double>(i + 1) - 2;
    const std::string label = token_label(tokens[i]);
    svg += text_at(widest + 1, baseline + 2, label, "end");
    svg += width_of(label) <= kCell ? text_at(margin + baseline - 4.5, side + 14, label, "middle")
                                    : turned_text_at(margin + baseline, side + 6, label, "end");
    for (size_t j = 0; j < count; ++j)
      cells.at(std::lround(shades.at(i * count + j) * kLevels)) += fmt::format("M{},{}h1v1h-1z", j, i);
  }
  svg += fmt::format(R"svg(<g transform="translate({:.1f},2) scale({})" fill="{}">)svg", margin, kCell,
                     kColours[0]);
  for (int level = 1; level <= kLevels; ++level)
    svg += fmt::format(R"(<path fill-opacity="{:.2f}" d="{}"/>)", level / double{kLevels}, cells.at(level));
  return fmt::format(
      R"(<svg viewBox="0 0 {:.1f} {:.1f}" role="img" font-size="{}">{}<path class="rule" fill="none" )"
      R"(stroke-width="0.08" d="M0,0H{}V{}H0z"/></g></svg>)",
      std::max(kChartWidth, margin + side + 3), side + std::max(margin + 3, 18.0), kFontSize, svg, count,
      count);
}

}  // namespace heed
