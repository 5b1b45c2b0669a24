// Tables for a terminal, and the parts of report.html.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "train/tasks/figure.h"

namespace heed {

// Rows of cells. The first row names the columns, and a row may end early.
using TextTable = std::vector<std::vector<std::string>>;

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

}  // namespace heed
