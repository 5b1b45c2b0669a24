#include "data/files/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "core/stream.h"
#include "data/files/json.h"

namespace heed {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "the format is little-endian");

// By DType.
constexpr std::array<std::string_view, 6> kDTypeNames = {"F32", "BF16", "F16", "I32", "I64", "U8"};
constexpr uint64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit
constexpr int64_t kMaxElements = int64_t{1} << 48;
// So that no one sync takes long enough to look like a hang.
constexpr int64_t kMostUnsynced = int64_t{1} << 30;

bool is_list_of_sizes(const json& list) {
  return list.is_array() && std::all_of(list.begin(), list.end(), [](const json& size) {
           return size.is_number_unsigned() && size.get<uint64_t>() <= kMaxElements;
         });
}

// The view that one entry of the header describes. Refusals start with `where`.
Tensor read_entry(json& entry, std::string_view data, const std::string& where) {
  require(entry.is_object() && entry["dtype"].is_string() && is_list_of_sizes(entry["shape"]) &&
              is_list_of_sizes(entry["data_offsets"]) && entry["data_offsets"].size() == 2,
          where, " lacks a valid dtype, shape or data_offsets");

  const auto name = entry["dtype"].get<std::string>();
  const auto* known = std::find(kDTypeNames.begin(), kDTypeNames.end(), name == "BOOL" ? "U8" : name);
  require(known != kDTypeNames.end(), where, " has the dtype ", name, ", which heed does not read");
  const auto dtype = static_cast<DType>(known - kDTypeNames.begin());

  const auto shape = entry["shape"].get<Shape>();
  require(shape.size() <= kMaxRank, where, " has ", shape.size(), " axes, and the limit is ", kMaxRank);
  int64_t room = kMaxElements;
  for (const int64_t size : shape) room /= std::max<int64_t>(size, 1);
  require(room > 0, where, " has the impossible shape ", shape);

  const auto [begin, end] = entry["data_offsets"].get<std::array<int64_t, 2>>();
  const int64_t bytes = count_of(shape) * size_of(dtype);
  require(end - begin == bytes, where, " has ", end - begin, " bytes, but ", name, shape, " takes ", bytes);
  require(end <= std::ssize(data), where, " ends at byte ", end, " of ", data.size(),
          ": the file is truncated");
  return Tensor::borrow(const_cast<char*>(data.data()) + begin, shape, contiguous_strides(shape), dtype,
                        Device::cpu);
}

}  // namespace

StreamedTensors streamed(const NamedTensors& tensors, const std::function<void(bool writes)>& prepare) {
  StreamedTensors all;
  for (const auto& [name, tensor] : tensors) {
    const auto read = [prepare, whole = tensor] {
      if (prepare) prepare(false);
      return whole.to(Device::cpu);
    };
    const auto write = [prepare, whole = tensor](const Tensor& values) {
      if (prepare) prepare(true);
      whole.copy_from(values);
      synchronize(whole.device());
    };
    all[name] = {tensor.shape(), tensor.dtype(), read, write};
  }
  return all;
}

void write_safetensors(OutputFile& file, const StreamedTensors& tensors, bool is_for_pytorch) {
  // With the widest elements first, every tensor is aligned.
  std::vector<std::pair<std::string, StreamedTensor>> ordered(tensors.begin(), tensors.end());
  std::ranges::stable_sort(ordered, {}, [](const auto& entry) { return -size_of(entry.second.dtype); });

  json entries = json::object();
  if (is_for_pytorch) entries["__metadata__"] = {{"format", "pt"}};
  int64_t offset = 0;
  for (const auto& [name, tensor] : ordered) {
    const int64_t bytes = count_of(tensor.shape) * size_of(tensor.dtype);
    entries[name] = {{"dtype", kDTypeNames.at(static_cast<size_t>(tensor.dtype))},
                     {"shape", tensor.shape},
                     {"data_offsets", {offset, offset + bytes}}};
    offset += bytes;
  }
  std::string header = entries.dump();
  while (header.size() % kLengthBytes != 0) header += ' ';

  const uint64_t length = header.size();
  file.write({reinterpret_cast<const char*>(&length), kLengthBytes});
  file.write(header);
  for (int64_t synced = 0; const auto& [name, tensor] : ordered) {
    const Tensor host = tensor.read();
    file.write({static_cast<const char*>(host.raw()), static_cast<size_t>(host.bytes())});
    if (file.bytes_written() - synced > kMostUnsynced) file.sync(), synced = file.bytes_written();
  }
}

NamedTensors read_safetensors(std::string_view content, const std::string& file_name) {
  require(content.size() >= kLengthBytes, file_name, ": ", content.size(),
          " bytes are too few for safetensors");
  uint64_t length = 0;
  std::memcpy(&length, content.data(), kLengthBytes);
  content.remove_prefix(kLengthBytes);
  require(length <= std::min<uint64_t>(content.size(), kMaxHeaderBytes), file_name, ": the header claims ",
          length, " bytes, so the file is truncated or is not safetensors");
  json entries = read_json_object(content.substr(0, length), file_name + ": the header");
  entries.erase("__metadata__");

  const std::string_view data = content.substr(length);
  NamedTensors tensors;
  std::vector<std::pair<int64_t, int64_t>> spans;  // offset and bytes
  for (const auto& entry : entries.items()) {
    const Tensor tensor = read_entry(entry.value(), data, message(file_name, ": the tensor ", entry.key()));
    spans.emplace_back(static_cast<const char*>(tensor.raw()) - data.data(), tensor.bytes());
    tensors.emplace(entry.key(), tensor);
  }

  std::sort(spans.begin(), spans.end());
  int64_t covered = 0;
  for (const auto& [offset, bytes] : spans) {
    require(offset == covered, file_name, ": the tensors overlap or leave a gap at byte ", covered);
    covered += bytes;
  }
  require(covered == std::ssize(data), file_name, ": ", data.size() - covered,
          " bytes follow the last tensor");
  return tensors;
}

}  // namespace heed
