// The safetensors format: the length of a JSON header in 8 bytes, the header, then the tensors' bytes.
#pragma once

#include <string>
#include <string_view>

#include "data/files/output_file.h"
#include "data/files/streamed_tensor.h"

namespace heed {

// The host holds a copy of only one tensor at a time.
void write_safetensors(OutputFile& file, const StreamedTensors& tensors, bool is_for_pytorch = false);
inline void write_safetensors(OutputFile& file, const NamedTensors& tensors, bool is_for_pytorch = false) {
  write_safetensors(file, streamed(tensors), is_for_pytorch);
}

// Checks all of `content` and gives CPU views into it, which may be unaligned: copy them before use.
// Refusals start with `file_name`.
NamedTensors read_safetensors(std::string_view content, const std::string& file_name);

}  // namespace heed
