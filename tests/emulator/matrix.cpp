// The tensor cores' instructions. In each 8 × 8 part of a matrix, lane l has row l / 4, and the l % 4-th
// 32 bits of that row.
#include <algorithm>

#include "tests/emulator/formats.h"

namespace heed::emulator {
namespace {

constexpr int kMostTerms = 32, kMostColumns = 256;
using Left = std::array<std::array<float, kMostTerms>, 16>;

uint16_t half_of(const Lanes& part, int row, int column) {
  return part[4 * row + column / 2] >> column % 2 * 16;
}

Lanes transposed(const Lanes& part) {
  Lanes result;
  for (int lane = 0; lane < 32; ++lane) {
    const int row = lane / 4, column = lane % 4 * 2;
    result[lane] = half_of(part, column, row) | uint64_t{half_of(part, column + 1, row)} << 16;
  }
  return result;
}

// ldmatrix and stmatrix.
Step move_matrices(const Instruction& in) {
  const bool is_load = in.name() == "ldmatrix", transposes = in.has("trans");
  return [=, parts = in.operands[is_load ? 0 : 1].slots, rows = in.operands[is_load ? 1 : 0]](Warp& warp) {
    std::array<uint32_t*, 32> starts;
    for (size_t i = 0; i < 8 * parts.size(); ++i)
      starts[i] = reinterpret_cast<uint32_t*>(warp.shared(warp.address(rows, static_cast<int>(i)), 16, 16));
    for (size_t i = 0; i < parts.size(); ++i) {
      const auto word = [&](int lane) -> uint32_t& { return starts[8 * i + lane / 4][lane % 4]; };
      Lanes part;
      if (is_load) {
        for (int lane = 0; lane < 32; ++lane) part[lane] = word(lane);
        warp.registers[parts[i]] = transposes ? transposed(part) : part;
      } else {
        part = transposes ? transposed(warp[parts[i]]) : warp[parts[i]];
        for (int lane = 0; lane < 32; ++lane) word(lane) = part[lane];
      }
    }
  };
}

// Calls body(i, value) for the elements that `bytes` holds.
template <size_t kBytes, class Body>
void unpack(const std::array<char, kBytes>& bytes, Format format, const Body& body) {
  const auto as = [&]<Format kFormat, class Bits>() {
    const auto elements = std::bit_cast<std::array<Bits, kBytes / sizeof(Bits)>>(bytes);
    for (int i = 0; i < std::ssize(elements); ++i) body(i, widened(elements[i], kFormat));
  };
  if (format == Format::bf16) as.template operator()<Format::bf16, uint16_t>();
  if (format == Format::f16) as.template operator()<Format::f16, uint16_t>();
  if (format == Format::tf32) as.template operator()<Format::tf32, uint32_t>();
  if (format == Format::e4m3) as.template operator()<Format::e4m3, uint8_t>();
  if (format == Format::e5m2) as.template operator()<Format::e5m2, uint8_t>();
}

// Calls body(row, term, value) for registers whose parts go down `down` at a time, and then across.
template <class Body>
void read_parts(const Warp& warp, const std::vector<int>& parts, int down, Format format, const Body& body) {
  const int across = 128 / bits_in(format);
  for (int i = 0; i < std::ssize(parts); ++i) {
    std::array<uint32_t, 32> words;
    std::ranges::copy(warp[parts[i]], words.begin());
    for (int row = 0; row < 8; ++row) {
      std::array<char, 16> bytes;
      std::memcpy(bytes.data(), &words[4 * row], 16);
      unpack(bytes, format, [&](int j, float x) { body(i % down * 8 + row, i / down * across + j, x); });
    }
  }
}

// d = a · b + c, where b has `columns` floats a row. Each of d's values gets `tag` as its upper half.
void multiply(Warp& warp, const std::vector<int>& d, const Left& a, const float* b, int terms,
              const std::vector<int>* c, uint64_t tag) {
  using Eight = float __attribute__((vector_size(32), aligned(4)));
  const size_t columns = 2 * d.size();
  for (size_t first = 0; first < columns; first += 8) {
    std::array<std::array<float, 8>, 16> sums;
    for (int top = 0; top < 16; top += 8) {
      Eight rows[8] = {};
      for (int k = 0; k < terms; ++k) {
        const Eight right = *reinterpret_cast<const Eight*>(b + k * columns + first);
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) rows[i] += a[top + i][k] * right;
      }
      std::memcpy(&sums[top], rows, sizeof(rows));
    }
    for (int e = 0; e < 4; ++e) {
      const size_t own = first / 2 + e;
      const float* const part = reinterpret_cast<const float*>(&sums) + e / 2 * 64 + e % 2;
      static constexpr Lanes kZeros = {};
      const Lanes& old = c == nullptr ? kZeros : warp[(*c)[own]];
      warp.set(d[own], [&](int lane) { return bits_of(float_of(old[lane]) + part[2 * lane]) | tag << 32; });
    }
  }
}

Step mma(const Instruction& in) {
  const Format format = format_of(in.types()[1].name);
  if (in.type().name != "f32" || !in.words[3].starts_with("m16n8")) return {};
  return [=, operands = in.operands, terms = std::stoi(in.words[3].substr(6))](Warp& warp) {
    Left a;
    std::array<float, 8 * kMostTerms> b;
    read_parts(warp, operands[1].slots, 2, format, [&](int i, int k, float x) { a[i][k] = x; });
    read_parts(warp, operands[2].slots, 1, format, [&](int j, int k, float x) { b[8 * k + j] = x; });
    multiply(warp, operands[0].slots, a, b.data(), terms, &operands[3].slots, 0);
  };
}

// Calls body(line, term, value) for `count` lines from `first` on of the matrix that a descriptor points to.
// A line is a row of a or a column of b. Neighbours in memory are terms, or lines if it is transposed.
template <class Body>
void read_shared(Warp& warp, uint64_t descriptor, bool is_transposed, int first, int count, Format format,
                 const Body& body) {
  const auto field = [&](int shift) { return static_cast<uint32_t>(descriptor >> shift & 0x3fff) * 16; };
  check(descriptor >> 62 != 0, "a wgmma without a swizzle is not emulated");
  const int width = 256 >> (descriptor >> 62), across = 128 / bits_in(format);
  const auto piece = [&](uint32_t offset) {
    Warp::Read read = {warp.shared(swizzled(field(0) + offset, width), 16, 16), {}, warp.committed_matmuls};
    std::memcpy(read.bytes.data(), read.place, 16);
    return warp.reads.emplace_back(read).bytes;
  };
  const auto row_start = [&](int row) { return row / 8 * field(32) + row % 8 * width; };
  for (int line = 0; line < count; line += is_transposed ? 8 : 1) {
    const int byte = 2 * (first + line);
    for (int k = 0; k < 16 && is_transposed; ++k)
      unpack(piece(byte / width * field(16) + byte % width + row_start(k)), format,
             [&](int i, float x) { body(line + i, k, x); });
    for (int half = 0; half < 2 && !is_transposed; ++half)
      unpack(piece(row_start(first + line) + 16 * half), format,
             [&](int i, float x) { body(line, half * across + i, x); });
  }
}

// It is computed at once. Its wait then checks that nothing has changed what it read.
Step wgmma(const Instruction& in) {
  const Format left = format_of(in.types()[1].name), right = format_of(in.types()[2].name);
  return [=, operands = in.operands](Warp& warp) {
    const auto flag = [&](size_t i) {
      return i < operands.size() && (warp.first(operands[i].slot()) & 1) != 0;
    };
    const std::vector<int>& d = operands[0].slots;
    const int columns = 2 * static_cast<int>(d.size());
    const bool in_registers = operands[1].slots.size() > 1;
    Left a;
    std::array<float, kMostColumns * kMostTerms> b;
    const auto set_left = [&](int i, int k, float x) { a[i][k] = x; };
    if (in_registers) {
      read_parts(warp, operands[1].slots, 2, left, set_left);
    } else {
      read_shared(warp, warp.first(operands[1].slot()), flag(6), warp.index % 4 * 16, 16, left, set_left);
    }
    read_shared(warp, warp.first(operands[2].slot()), flag(in_registers ? 6 : 7), 0, columns, right,
                [&](int j, int k, float x) { b[k * columns + j] = x; });
    multiply(warp, d, a, b.data(), 256 / bits_in(left), flag(3) ? &d : nullptr,
             kMatmulTag + warp.committed_matmuls);
  };
}

Step wait_for_matmuls(const Instruction& in) {
  return [pending = in.slot(0)](Warp& warp) {
    warp.yield_by_chance();
    if (warp.outcome == Warp::Outcome::yield) {
      warp.outcome = Warp::Outcome::retry;
      return;
    }
    const uint32_t left =
        std::min<uint32_t>(warp.first(pending), warp.committed_matmuls - warp.finished_matmuls);
    warp.finished_matmuls = warp.committed_matmuls - left;
    std::erase_if(warp.reads, [&](const Warp::Read& read) {
      check(std::memcmp(read.place, read.bytes.data(), 16) == 0, "shared memory at ",
            read.place - warp.block->shared.data(), " changed while a wgmma was reading it");
      return read.group < warp.finished_matmuls;
    });
  };
}

}  // namespace

Step decode_matrix(Instruction& in) {
  const std::string& op = in.name();
  if (op == "ldmatrix" || op == "stmatrix") return move_matrices(in);
  if (op == "movmatrix")
    return [d = in.slot(0), a = in.slot(1)](Warp& warp) { warp.registers[d] = transposed(warp[a]); };
  if (op == "mma") return mma(in);
  if (op != "wgmma") return {};
  if (in.has("fence")) return [](Warp&) {};
  if (in.has("commit_group")) return [](Warp& warp) { ++warp.committed_matmuls; };
  return in.has("wait_group") ? wait_for_matmuls(in) : wgmma(in);
}

}  // namespace heed::emulator
