// Tables for a terminal, and the parts of report.html.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "train/tasks/figure.h"

namespace heed {

// Rows of cells. The first row names the columns, and a row may end early.
using TextTable = std::vector<std::vector<std::string>>;

// The last cell of a row that a page sets off.
inline constexpr const char* kBestRowMark = "best";

// Writes the numbers of a column with the same decimals, which give most of them five digits.
std::function<std::string(double)> column_format(std::vector<double> values);

// In aligned columns, safe on a terminal: the first column to the left, the others to the right.
std::string table_text(TextTable table);

// These make the parts of a page. All text that they are given stays text.
std::string html_paragraph(const std::string& text);
std::string html_table(const TextTable& table);
std::string html_figures(const std::string& heading, const std::vector<Figure>& figures);  // empty for none

// Replaces the folder's report with a page that needs no other file, and runs no script. It is not synced:
// a run does not wait for the disk for something that its next validation writes again.
void save_page(const std::filesystem::path& folder, const std::string& body);

// At most `most` bytes of the text, such that no markup can come of them.
std::string html_text(std::string_view text, size_t most = 1 << 14);

// Figures as HTML and inline SVG, for the styles of page.cpp. Each result's size is bounded.
std::string draw(const std::string& text);
std::string draw(const Lines& lines);  // series of one name share a colour
std::string draw(const Matrix& matrix);
std::string draw(const Image& image);
// A square of cells with shades from 0 to 1, and a token beside each row and below each column.
std::string draw_token_cells(const std::vector<std::string>& tokens, const std::vector<double>& shades);

// A chart on white, as a file that starts with the signature.
inline constexpr std::string_view kSvgSignature = R"(<svg class="heed" xmlns="http://www.w3.org/2000/svg")";
std::string svg_file(const Lines& lines);

}  // namespace heed
