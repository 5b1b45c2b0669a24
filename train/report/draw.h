// Figures as HTML and inline SVG, for the styles of page.cpp. Each result's size is bounded.
#pragma once

#include <string_view>

#include "train/tasks/figure.h"

namespace heed {

// At most `most` bytes of the text, such that no markup can come of them.
std::string html_text(std::string_view text, size_t most = 1 << 14);

std::string draw(const std::string& text);
std::string draw(const Lines& lines);  // series of one name share a colour
std::string draw(const Matrix& matrix);
std::string draw(const Image& image);

}  // namespace heed
