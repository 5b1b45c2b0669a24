#include "data/files/array.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cstring>

#include "core/portable.h"

namespace heed {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kLongestArrayRow = 1 << 27;
constexpr std::string_view kNpyMagic = "\x93NUMPY";
// From IDX's code 8 on: the kind of number, and its bytes.
constexpr std::string_view kIdxKinds = "ui iiff", kIdxBytes = "11 2448";

bool starts_idx(const std::string& start) {
  const auto code = start.size() < 4 ? kIdxKinds.size() : static_cast<size_t>(start[2] - 8);
  return code < kIdxKinds.size() && kIdxKinds[code] != ' ' && start[0] == 0 && start[1] == 0 && start[3] > 0;
}

// The header is a Python dictionary.
std::string_view text_after(std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  return header.substr(std::min(header.find_first_not_of(": '\"", colon), header.size()));
}

template <class T>
void convert(std::vector<double>& out, const std::string& bytes) {
  for (size_t i = 0; i < out.size(); ++i) {
    T value;
    std::memcpy(&value, &bytes[i * sizeof(T)], sizeof(T));
    out[i] = static_cast<double>(static_cast<std::conditional_t<std::is_class_v<T>, float, T>>(value));
  }
}

// Null for a type that is not read.
auto* converter_for(char kind, int64_t bytes) {
  using Converter = decltype(&convert<float>);
  const auto by_size = [bytes](Converter one, Converter two, Converter four, Converter eight) {
    return bytes == 1 ? one : bytes == 2 ? two : bytes == 4 ? four : bytes == 8 ? eight : nullptr;
  };
  if (kind == 'f') return by_size(nullptr, convert<Float16>, convert<float>, convert<double>);
  if (kind == 'i') return by_size(convert<int8_t>, convert<int16_t>, convert<int32_t>, convert<int64_t>);
  if (kind != 'u' && kind != 'b') return Converter{};
  return by_size(convert<uint8_t>, convert<uint16_t>, convert<uint32_t>, convert<uint64_t>);
}

}  // namespace

bool Array::starts_one(const MappedFile& file) {
  const std::string start = file.part(0, kNpyMagic.size());
  return start == kNpyMagic || starts_idx(start);
}

Array Array::open(const std::string& path) {
  const MappedFile file = MappedFile::open(path);
  Array array(file.is_gzip() ? file.unpacked() : file);
  require(starts_one(array.contents_), path, " is neither a .npy nor an IDX file",
          file.part(0, 2) == "PK" ? "; unzip it, and name the .npy files that it holds" : "");
  starts_idx(array.contents_.part(0, 4)) ? array.read_idx_header() : array.read_npy_header();
  require(array.shape_.size() <= kMaxRank, path, " has ", array.shape_.size(), " axes, and the limit is ",
          kMaxRank);

  auto needed = static_cast<double>(array.element_bytes_);  // A wrong header may overflow 64 bits.
  for (const int64_t size : array.shape_) needed *= static_cast<double>(size);
  require(!array.shape_.empty() && needed > 0, path, " has the shape ", array.shape_,
          ", which holds no example");
  const int64_t present = array.contents_.size() - array.start_;
  require(needed == static_cast<double>(present), path, " has ", present, " bytes of data, too ",
          needed > static_cast<double>(present) ? "few" : "many", " for its shape ", array.shape_,
          "; fetch or save it again");
  require(count_of(array.shape_) / array.shape_[0] <= kLongestArrayRow, path, " has the shape ", array.shape_,
          ", but an example may have at most ", kLongestArrayRow,
          " numbers; its first axis must count the examples");
  return array;
}

void Array::read_idx_header() {
  const std::string start = contents_.part(0, 4);
  is_idx_ = big_endian_ = true;
  kind_ = kIdxKinds[start[2] - 8];
  element_bytes_ = kIdxBytes[start[2] - 8] - '0';
  for (start_ = 4; std::ssize(shape_) < start[3]; start_ += 4) {
    uint32_t size = 0;
    contents_.read(start_, 4, &size);
    shape_.push_back(__builtin_bswap32(size));
  }
}

void Array::read_npy_header() {
  constexpr int64_t kLengthAt = 8, kLongestHeader = 1 << 16;
  const int64_t length_bytes = contents_.part(kNpyMagic.size(), 1) == "\x01" ? 2 : 4;
  uint32_t length = 0;
  contents_.read(kLengthAt, length_bytes, &length);
  start_ = kLengthAt + length_bytes + length;
  const std::string header =
      contents_.part(kLengthAt + length_bytes, std::min<int64_t>(length, kLongestHeader));

  const std::string_view type = text_after(header, "descr"), sizes = text_after(header, "shape");
  require(type.size() > 2 && sizes.starts_with('(') && sizes.find(')') != std::string_view::npos,
          contents_.path(), " has a damaged header; save it again");
  big_endian_ = type[0] == '>';
  kind_ = type[1];
  std::from_chars(&type[2], type.data() + type.size(), element_bytes_);
  require(converter_for(kind_, element_bytes_) != nullptr, contents_.path(),
          " holds text, objects or records; save plain numbers, or labels as a text file with one a line");
  column_major_ = text_after(header, "fortran_order").starts_with("True");
  for (const char *at = sizes.data(), *end = at + sizes.find(')'); at < end; ++at) {
    if (*at >= '0' && *at <= '9') at = std::from_chars(at, end, shape_.emplace_back()).ptr;
  }
}

std::vector<double> Array::row(int64_t index, int64_t first, int64_t most) const {
  const int64_t length = count_of(shape_) / shape_[0], count = std::min(most, length - first);
  std::string bytes(count * element_bytes_, '\0');
  if (!column_major_)
    contents_.read(start_ + (index * length + first) * element_bytes_, std::ssize(bytes), bytes.data());
  for (int64_t i = 0; column_major_ && i < count; ++i) {
    int64_t place = 0, rest = first + i;
    for (size_t axis = shape_.size() - 1; axis > 0; rest /= shape_[axis--])
      place = place * shape_[axis] + rest % shape_[axis];
    contents_.read(start_ + (place * shape_[0] + index) * element_bytes_, element_bytes_,
                   &bytes[i * element_bytes_]);
  }
  for (auto at = bytes.begin(); big_endian_ && element_bytes_ > 1 && at != bytes.end(); at += element_bytes_)
    std::reverse(at, at + element_bytes_);
  std::vector<double> values(count);
  converter_for(kind_, element_bytes_)(values, bytes);
  return values;
}

std::string encode_npy(std::span<const int32_t> values, const Shape& shape) {
  constexpr int64_t kBeforeHeader = 10, kAlignment = 64;
  std::string header = "{'descr': '<i4', 'fortran_order': False, 'shape': (";
  for (const int64_t size : shape) header += message(size, ',');
  header += ")}";
  header.resize(round_up(kBeforeHeader + std::ssize(header) + 1, kAlignment) - kBeforeHeader - 1, ' ');
  header += '\n';
  const std::string version_and_length = {1, 0, static_cast<char>(header.size() % 256),
                                          static_cast<char>(header.size() / 256)};
  return message(kNpyMagic, version_and_length, header,
                 std::string_view(reinterpret_cast<const char*>(values.data()), values.size_bytes()));
}

}  // namespace heed
