// JSON Lines: an object on each line, with its text under one field.
#pragma once

#include "data/files/mapped_file.h"
#include "data/text/splitter.h"

namespace heed {

// By the name, less any .gz: .jsonl, .ndjson, or .json if its first line is such an object.
bool is_json_lines(const MappedFile& file, const std::string& field);

// The first place from `offset` on that follows a line feed, or the end of the file.
int64_t next_line(const MappedFile& file, int64_t offset);

// Hands on the text of each line from `begin` to `end`. Blank lines are skipped.
void read_records(const MappedFile& file, int64_t begin, int64_t end, const std::string& field,
                  const TakeText& take);

// "file:line" of the byte at `offset`.
std::string place_in(const MappedFile& file, int64_t offset);

}  // namespace heed
