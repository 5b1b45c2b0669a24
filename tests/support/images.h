#pragma once

#include <random>

#include "data/images/image.h"
#include "support/scratch.h"

namespace heed::test {

// Noisy stripes that run across in kind 0, down in kind 1 and aslant in kind 2, moved along by `pan` pixels.
inline Image stripes(int kind, unsigned seed, int64_t side = 8, int64_t pan = 0) {
  std::mt19937 random(seed);
  Image image = {side, side, 3};
  for (int64_t i = 0; i < side * side * 3; ++i) {
    const int64_t y = i / 3 / side, x = i / 3 % side;
    const int64_t place = pan + (kind == 0 ? y : kind == 1 ? x : x + y);
    image.pixels.push_back(static_cast<uint8_t>(place / 2 % 2 * 160 + i % 3 * 20 + random() % 30));
  }
  return image;
}

// FOLDER/CLASS/N.png for the three kinds of stripes.
inline void write_stripes(const Scratch& scratch, const std::string& folder, unsigned each) {
  for (int kind = 0; const char* name : {"across", "down", "slant"}) {
    for (unsigned i = 0; i < each; ++i)
      scratch.write(message(folder, '/', name, '/', i, ".png"), encode_png(stripes(kind, 3 * i + kind)));
    ++kind;
  }
}

// `type` and `shape` as NumPy spells them, such as "<f4" and "(2, 3)".
template <class T>
std::string npy(const std::vector<T>& values, const std::string& type, const std::string& shape,
                const std::string& is_fortran = "False") {
  const std::string header =
      message("{'descr': '", type, "', 'fortran_order': ", is_fortran, ", 'shape': ", shape, ", }\n");
  return message("\x93NUMPY\x01", '\0', static_cast<char>(header.size()), '\0', header,
                 std::string_view(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)));
}

}  // namespace heed::test
