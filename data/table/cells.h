// What the text of one cell means.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/text.h"

namespace heed {

// As UTF-8, with plain spaces. Bytes that are not UTF-8 are taken for Latin-1.
std::string cell_text(std::string_view cell);
// That in lower case, for comparing.
std::string folded(std::string_view cell);
// That in quotes and cut short, for a message.
std::string in_quotes(std::string_view cell);

// Empty, or one of the usual ways to say that there is no value.
bool is_missing(std::string_view cell);
// A number or a date, or something that is probably a damaged one.
bool starts_like_number(std::string_view cell);

// A finite number with this decimal mark. Thousands may be grouped, and it may have a currency or percent
// sign.
std::optional<double> parse_number(std::string_view cell, char decimal);

}  // namespace heed
