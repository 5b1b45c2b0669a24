// Reads YAML into a tree in which every value knows where it was written. Aliases and `<<` are expanded.
#pragma once

#include "layers/keys.h"

namespace heed::config {

Value read_yaml_file(const std::filesystem::path& file);
Value parse_yaml(std::string text, const std::shared_ptr<const Source>& source);

// The value on one line, such that parsing it gives it back.
std::string flow_yaml(const Value& value);

// A user's text for a message: cut short, with control characters escaped.
std::string shown(std::string_view text);

}  // namespace heed::config
