// Arrays of numbers in NumPy's .npy format and in MNIST's IDX.
#pragma once

#include <span>

#include "core/tensor.h"
#include "data/files/mapped_file.h"

namespace heed {

class Array {
 public:
  // Either format, plain or gzipped. A plain file stays on the disk.
  static Array open(const std::string& path);
  static bool starts_one(const MappedFile& file);

  const MappedFile& contents() const { return contents_; }
  const Shape& shape() const { return shape_; }
  bool is_idx() const { return is_idx_; }
  char kind() const { return kind_; }  // as in NumPy: 'f' float, 'i' signed, 'u' unsigned, 'b' boolean
  int64_t element_bytes() const { return element_bytes_; }

  // The numbers under one index of the first axis, row-major: all, or up to `most` from `first` on.
  std::vector<double> row(int64_t index, int64_t first = 0, int64_t most = INT64_MAX) const;

 private:
  explicit Array(MappedFile contents) : contents_(std::move(contents)) {}
  void read_npy_header();
  void read_idx_header();

  MappedFile contents_;
  Shape shape_;
  int64_t start_ = 0;
  int64_t element_bytes_ = 1;
  char kind_ = 'u';
  bool is_idx_ = false, big_endian_ = false, column_major_ = false;
};

std::string encode_npy(std::span<const int32_t> values, const Shape& shape);

}  // namespace heed
