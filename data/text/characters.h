// Reads text files as Unicode characters, however they were saved.
#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "data/files/mapped_file.h"

namespace heed {

// Whether a file that starts so has a UTF-16 byte order mark, and is not other bytes that only look like one.
bool is_utf16(std::string_view start);

// Gives `take` the files' characters, block by block: from UTF-8 or UTF-16, without a byte order mark, with
// each line ending in a line feed and U+FFFD for what is invalid. Returns a warning for each kind of change.
std::vector<std::string> read_characters(std::span<const MappedFile> files,
                                         const std::function<void(std::u32string_view)>& take);

}  // namespace heed
