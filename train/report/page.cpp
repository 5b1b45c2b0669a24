#include "train/report/page.h"

#include <fmt/format.h>
#include <yaml-cpp/binary.h>

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/log.h"
#include "core/portable.h"
#include "core/text.h"
#include "data/files/output_file.h"
#include "train/run/folder.h"

namespace heed {
namespace {

constexpr int64_t kMostNumberedCells = 16;  // on a side, like the next two
constexpr int64_t kMostShadedCells = 128;
constexpr int64_t kLongestSide = 768;
constexpr size_t kLongestName = 120;
constexpr size_t kMostListedCells = 10;

std::string img_element(const Image& image, std::string_view style = "") {
  const std::string png = encode_png(image);
  return fmt::format(R"(<img alt="" class="{}" src="data:image/png;base64,{}">)", style,
                     YAML::EncodeBase64(reinterpret_cast<const uint8_t*>(png.data()), png.size()));
}

// A value's strength, from 0 to 1. The root keeps small values in sight beside a large one.
double shade(double value, double largest) {
  return std::isfinite(value) && value > 0 ? std::sqrt(value / largest) : 0;
}

std::string numbered_cells(const Matrix& matrix, double largest) {
  const auto heading = [&](int64_t i) {
    return "<th><span>" + html_text(matrix.names.at(i), kLongestName) + "</span>";
  };
  const bool are_short =
      std::ranges::all_of(matrix.names, [](const std::string& name) { return name.size() <= 3; });
  std::string html = fmt::format(R"(<table class="cells"><tr class="{}"><td>)", are_short ? "" : "turned");
  for (int64_t column = 0; column < matrix.columns; ++column) html += heading(column);
  for (int64_t row = 0; row < matrix.rows; ++row) {
    html += "<tr>" + heading(row);
    for (int64_t column = 0; column < matrix.columns; ++column) {
      const double value = matrix.values[row * matrix.columns + column];
      html += fmt::format(R"(<td style="background:rgba(58,134,224,{:.2f});">{:.{}f})",
                          shade(value, largest) * 0.8, value, value == std::round(value) ? 0 : 2);
    }
  }
  return html + "</table>";
}

// One colour of varying opacity suits both themes. A pixel shows the largest of the cells that it covers.
std::string shaded_cells(const Matrix& matrix, double largest) {
  const int64_t side = ceil_div(std::max(matrix.rows, matrix.columns), kMostShadedCells);
  Image image = {ceil_div(matrix.rows, side), ceil_div(matrix.columns, side), 4};
  for (int64_t i = 0; i < image.height * image.width; ++i)
    image.pixels.insert(image.pixels.end(), {58, 134, 224, 0});
  for (int64_t i = 0; i < std::ssize(matrix.values); ++i) {
    uint8_t& opacity =
        image.pixels[4 * (i / matrix.columns / side * image.width + i % matrix.columns / side) + 3];
    opacity = std::max(opacity, static_cast<uint8_t>(255 * shade(matrix.values[i], largest)));
  }
  return img_element(image, "framed");
}

std::string largest_off_diagonal(const Matrix& matrix) {
  std::vector<int64_t> cells;
  for (int64_t i = 0; i < std::ssize(matrix.values); ++i) {
    if (i / matrix.columns != i % matrix.columns && matrix.values[i] > 0) cells.push_back(i);
  }
  std::ranges::stable_sort(cells, std::greater(), [&](int64_t i) { return matrix.values[i]; });
  cells.resize(std::min(cells.size(), kMostListedCells));
  std::string html;
  for (const int64_t i : cells) {
    html += fmt::format("<tr><td>{}<td>{}<td>{:.7g}",
                        html_text(matrix.names.at(i / matrix.columns), kLongestName),
                        html_text(matrix.names.at(i % matrix.columns), kLongestName), matrix.values[i]);
  }
  return cells.empty()
             ? ""
             : fmt::format("<table><tr><th>{}<th>{}<th>{}</table>", html_text(matrix.y_label, kLongestName),
                           html_text(matrix.x_label, kLongestName), html);
}

constexpr size_t kMostFigures = 24;  // under one heading

constexpr const char* kHead = R"(<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --page: #fff; --ink: #1c2128; --faint: #59636e; --rule: #dfe3e8; }
@media (prefers-color-scheme: dark) { :root { --page: #14171c; --ink: #e4e8ed; --faint: #9aa4af; --rule: #30363f; } }
body { max-width: 1040px; margin: 20px auto; padding: 0 16px; font: 14px/1.4 system-ui, sans-serif;
  background: var(--page); color: var(--ink); overflow-wrap: anywhere; }
h1 { font-size: 22px; margin: 0; } h2 { font-size: 16px; margin: 20px 0 8px; }
p { color: var(--faint); margin: 4px 0 8px; } figure p { font-size: 12px; margin: 2px 0; }
section { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(44%, 220px), 1fr)); gap: 12px 24px; }
figure { margin: 0; grid-column: span 2; overflow-x: auto; } figcaption { font-weight: 600; margin-bottom: 4px; }
figure.narrow { grid-column: span 1; } figure.wide { grid-column: 1 / -1; } div { overflow-x: auto; }
pre { margin: 0; padding: 10px; border: 1px solid var(--rule); white-space: pre-wrap; font-size: 12px; }
img { width: 100%; max-height: 80vh; object-fit: contain; image-rendering: pixelated; }
.framed { outline: 1px solid var(--rule); outline-offset: -1px; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal; }
th, td { padding: 4px 8px; text-align: right; border-bottom: 1px solid var(--rule); }
th { color: var(--faint); font-weight: 400; } div tr > :first-child { text-align: left; padding-left: 0; }
.cells { font-size: 12px; } .cells td, .cells th { padding: 4px 6px; border: 0; text-align: center; }
.turned span { writing-mode: vertical-rl; } .turned th { vertical-align: bottom; }
td { white-space: nowrap; } div tr > :first-child { white-space: normal; min-width: 6em; overflow-wrap: anywhere; }
small { display: block; color: var(--faint); }
tr.best { font-weight: 700; background: rgba(58,134,224,0.14); }
text { fill: var(--faint); } .rule { stroke: var(--rule); }
.scale { display: block; }
.scale b { display: inline-block; width: 80px; height: 9px; margin: 0 4px; background: linear-gradient(to right,
  #3a86e000, #3a86e040 6%, #3a86e080 25%, #3a86e0bf 56%, #3a86e0); }
</style>
)";

const char* width_of(const Figure& figure) {
  if (const auto* matrix = std::get_if<Matrix>(&figure.content))
    return matrix->names.empty() && matrix->tokens.empty() ? "narrow" : "";
  if (const auto* image = std::get_if<Image>(&figure.content)) {
    return image->width > 2 * image->height ? "wide" : "";
  }
  return std::holds_alternative<Lines>(figure.content) ? "" : "wide";
}

}  // namespace

std::string html_text(std::string_view text, size_t most) {
  const std::string_view kept = cut_short(text, most);
  std::string html;
  for (const char c : printable(kept)) {
    const bool is_special = std::string_view("&<>\"'").find(c) != std::string_view::npos;
    html += c == '<'     ? "&lt;"
            : c == '>'   ? "&gt;"
            : is_special ? fmt::format("&#{};", int{c})
                         : std::string(1, c);
  }
  return kept.size() < text.size() ? html + "…" : html;
}

// A browser drops the line feed that follows <pre>.
std::string draw(const std::string& text) { return "<pre>\n" + html_text(text) + "</pre>"; }

std::string draw(const Matrix& matrix) {
  require(matrix.rows > 0 && matrix.columns > 0 && matrix.rows * matrix.columns == std::ssize(matrix.values),
          "a matrix of ", matrix.rows, " by ", matrix.columns, " has ", matrix.values.size(), " values");
  double largest = 0;
  for (const double value : matrix.values)
    largest = std::isfinite(value) ? std::max(largest, value) : largest;
  const bool is_numbered =
      !matrix.names.empty() && std::max(matrix.rows, matrix.columns) <= kMostNumberedCells;
  std::string cells;
  if (is_numbered) {
    cells = numbered_cells(matrix, largest);
  } else if (std::ssize(matrix.tokens) == matrix.rows && matrix.rows == matrix.columns) {
    std::vector<double> shades = matrix.values;
    for (double& value : shades) value = shade(value, largest);
    cells = draw_token_cells(matrix.tokens, shades);
  } else {
    cells = shaded_cells(matrix, largest);
  }
  return fmt::format("{}<p>↓ {}, → {}{}</p>{}", cells, html_text(matrix.y_label, kLongestName),
                     html_text(matrix.x_label, kLongestName),
                     is_numbered ? "" : fmt::format(R"(<span class="scale">0<b></b>{:.3g}</span>)", largest),
                     is_numbered || matrix.names.empty() ? "" : largest_off_diagonal(matrix));
}

std::string draw(const Image& image) {
  require(image.height > 0 && image.width > 0 && (image.channels == 1 || image.channels == 3) &&
              image.height * image.width * image.channels == std::ssize(image.pixels),
          "an image of ", image.height, " by ", image.width, " by ", image.channels, " has ",
          image.pixels.size(), " values");
  const int64_t step = ceil_div(std::max(image.height, image.width), kLongestSide);
  if (step == 1) return img_element(image);
  Image small = {ceil_div(image.height, step), ceil_div(image.width, step), image.channels};
  small.pixels.resize(small.height * small.width * small.channels);
  resample(small.pixels, small.height, small.width, image);
  return img_element(small);
}

std::string html_paragraph(const std::string& text) { return "<p>" + html_text(text) + "</p>\n"; }

std::string html_table(const TextTable& table) {
  std::string html;
  for (const auto& row : table) {
    const char* tag = html.empty() ? "<th>" : "<td>";
    html += !html.empty() && row.size() > 1 && row.back() == kBestRowMark ? R"(<tr class="best">)" : "<tr>";
    for (const std::string& cell : row) {
      // A deviation goes below its mean, which halves the column.
      const size_t sign = std::min(cell.find(" ± "), cell.size());
      html += tag + html_text(cell.substr(0, sign));
      if (sign < cell.size()) html += "<small>" + html_text(cell.substr(sign)) + "</small>";
    }
  }
  return "<div><table>" + html + "</table></div>\n";
}

std::string html_figures(const std::string& heading, const std::vector<Figure>& figures) {
  if (figures.empty()) return "";
  std::string html = "<h2>" + html_text(heading) + "</h2><section>\n";
  for (size_t i = 0; i < std::min(figures.size(), kMostFigures); ++i) {
    html += message("<figure class=\"", width_of(figures[i]), "\"><figcaption>", html_text(figures[i].title),
                    "</figcaption>",
                    std::visit([](const auto& content) { return draw(content); }, figures[i].content),
                    "</figure>\n");
  }
  return html + "</section>\n";
}

void save_page(const std::filesystem::path& folder, const std::string& body) {
  const std::string name = html_text(std::filesystem::canonical(folder).filename().string());
  replace_file(folder / kReportFile,
               message(kHead, "<title>", name, "</title>\n<h1>", name, "</h1>\n", body, "</html>\n"),
               /*syncs=*/false);
}

std::function<std::string(double)> column_format(std::vector<double> values) {
  constexpr int kMostDecimals = 8;
  for (double& value : values) value = std::abs(value);
  std::erase_if(values, [](double value) { return !std::isnormal(value); });
  std::ranges::sort(values);
  const double usual = values.empty() ? 1 : values[(values.size() - 1) / 2];
  const int decimals = std::max(0, 4 - static_cast<int>(std::floor(std::log10(usual))));
  return [decimals](double value) {
    return decimals > kMostDecimals || std::abs(value) >= 1e12 ? fmt::format("{:.4e}", value)
                                                               : fmt::format("{:.{}f}", value, decimals);
  };
}

std::string table_text(TextTable table) {
  std::vector<int64_t> widths(table.front().size());
  for (auto& row : table) {
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = printable(row[i]);
      const auto starts_character = [](char byte) { return (byte & 0xc0) != 0x80; };
      widths[i] = std::max(widths[i], std::ranges::count_if(row[i], starts_character));
    }
  }
  std::string text;
  for (const auto& row : table) {
    text += fmt::format("{:<{}}", row[0], widths[0]);
    for (size_t i = 1; i < row.size(); ++i) text += fmt::format("  {:>{}}", row[i], widths[i]);
    text.erase(text.find_last_not_of(' ') + 1) += '\n';
  }
  return text;
}

}  // namespace heed
