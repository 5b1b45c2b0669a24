#include "train/report/page.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/error.h"
#include "core/log.h"
#include "data/files/output_file.h"
#include "train/run/folder.h"

namespace heed {
namespace {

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
th, td { padding: 4px 10px; text-align: right; border-bottom: 1px solid var(--rule); }
th { color: var(--faint); font-weight: 400; } div tr > :first-child { text-align: left; padding-left: 0; }
.cells { font-size: 12px; } .cells td, .cells th { padding: 4px 6px; border: 0; text-align: center; }
.turned span { writing-mode: vertical-rl; } .turned th { vertical-align: bottom; }
text { fill: var(--faint); font-size: 11px; }
path { fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round; stroke-linecap: round; }
path.rule { color: var(--rule); stroke-width: 1; } path.lone { stroke-width: 6; } path.dashed { stroke-dasharray: 4; }
i { display: inline-block; width: 16px; margin: 0 4px 3px 8px; border-top: 3px solid; }
i.dashed { border-top-style: dotted; }
.c0 { color: #3a86e0; } .c1 { color: #e8792b; } .c2 { color: #1fa374; } .c3 { color: #d6569d; }
.c4 { color: #9170e0; } .c5 { color: #b59a12; } .c6 { color: #e04b4b; } .c7 { color: #7d8a96; }
</style>
)";

const char* width_of(const Figure& figure) {
  if (const auto* matrix = std::get_if<Matrix>(&figure.content)) return matrix->names.empty() ? "narrow" : "";
  if (const auto* image = std::get_if<Image>(&figure.content)) {
    return image->width > 2 * image->height ? "wide" : "";
  }
  return std::holds_alternative<Lines>(figure.content) ? "" : "wide";
}

}  // namespace

std::string html_paragraph(const std::string& text) { return "<p>" + html_text(text) + "</p>\n"; }

std::string html_table(const TextTable& table) {
  std::string html;
  for (const auto& row : table) {
    const char* tag = html.empty() ? "<th>" : "<td>";
    html += "<tr>";
    for (const std::string& cell : row) html += tag + html_text(cell);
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
  const std::string name =
      html_text((folder.has_filename() ? folder : folder.parent_path()).filename().string());
  replace_file(folder / kReportFile,
               message(kHead, "<title>", name, "</title>\n<h1>", name, "</h1>\n", body, "</html>\n"),
               /*syncs=*/false);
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
