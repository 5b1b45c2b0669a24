// The instructions whose lanes work alone, on registers.
#include <algorithm>
#include <cfenv>
#include <cfloat>
#include <cmath>

#include "tests/emulator/formats.h"

namespace heed::emulator {
namespace {

// Integers of all widths are computed in 64 bits.
template <class T>
T read(uint64_t x, int bits) {
  if constexpr (std::is_same_v<T, float>) return float_of(x);
  if constexpr (std::is_same_v<T, double>) return std::bit_cast<double>(x);
  if constexpr (std::is_integral_v<T>) return extended<T>(x, bits);
}

template <class T>
uint64_t written(T x) {
  if constexpr (std::is_same_v<T, float>) return bits_of(x);
  if constexpr (std::is_same_v<T, double>) return std::bit_cast<uint64_t>(x);
  return static_cast<uint64_t>(x);
}

// The first operand becomes formula(a, b, c, d) of the others. a and b are Ts; c and d are bits.
template <class T, class Formula>
Step lanewise(const Instruction& in, const Formula& formula) {
  const auto source = [&](size_t i) {
    return in.slot(static_cast<int>(std::min(i, in.operands.size() - 1)));
  };
  const std::array slots = {in.slot(0), source(1), source(2), source(3), source(4)};
  return [slots, formula, bits = in.types().back().bits](Warp& warp) {
    const Lanes &a = warp[slots[1]], &b = warp[slots[2]], &c = warp[slots[3]], &d = warp[slots[4]];
    warp.set(slots[0], [&, bits](int i) {
      return written(formula(read<T>(a[i], bits), read<T>(b[i], bits), c[i], d[i]));
    });
  };
}

#define HEED_FORMULA(condition, value)                                                                \
  if (condition)                                                                                      \
  return lanewise<T>(in, [=]([[maybe_unused]] T a, [[maybe_unused]] T b, [[maybe_unused]] uint64_t c, \
                             [[maybe_unused]] uint64_t d) { return value; })

template <class T>
Step comparison(const Instruction& in) {
  // Each has a bit for less, equal, greater and unordered.
  static const std::map<std::string, uint64_t> kOutcomes = {
      {"lt", 1},  {"eq", 2},  {"le", 3},   {"gt", 4},   {"ne", 5},   {"ge", 6},   {"num", 7},
      {"nan", 8}, {"ltu", 9}, {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}};
  const uint64_t truths = kOutcomes.at(in.words[1]);
  HEED_FORMULA(in.operands.size() == 3, truths >> (a < b ? 0UL : a == b ? 1UL : a > b ? 2UL : 3UL) & 1);
  return {};
}

uint64_t permuted(uint64_t bytes, uint64_t choice) {
  uint64_t result = 0;
  for (int i = 0; i < 4; ++i, choice >>= 4) {
    const uint64_t byte = bytes >> 8 * (choice & 7) & 0xff;
    result |= ((choice & 8) == 0 ? byte : (byte >> 7) * 0xff) << 8 * i;
  }
  return result;
}

uint64_t low_ones(uint64_t count) { return count >= 64 ? ~0UL : (1UL << count) - 1; }

uint64_t reversed(uint64_t x, int bits) {
  uint64_t result = 0;
  for (int i = 0; i < bits; ++i) result = result << 1 | (x >> i & 1);
  return result;
}

// Sums and products are taken unsigned, as they may wrap.
template <class T>
Step integer(const Instruction& in) {
  using Wide = std::conditional_t<std::is_signed_v<T>, __int128_t, __uint128_t>;
  const std::string& op = in.name();
  const int bits = in.type().bits;
  const uint64_t most_shift = in.has("clamp") ? 32 : 31, shift_mask = in.has("clamp") ? UINT32_MAX : 31;
  const uint64_t adds = op == "mad" ? 1 : 0;
  if (op == "setp") return comparison<T>(in);
  if (in.has("cc") || in.has("sat")) return {};
  HEED_FORMULA(op == "add", written(a) + written(b));
  HEED_FORMULA(op == "sub", written(a) - written(b));
  HEED_FORMULA(op == "neg", 0 - written(a));
  HEED_FORMULA(in.has("hi"), written(static_cast<T>(Wide{a} * b >> bits)) + adds * c);
  HEED_FORMULA(op == "mul" || op == "mad", written(a) * written(b) + adds * c);
  HEED_FORMULA(op == "div", b == 0 ? T{} : b + 1 == 0 && T(-1) < 0 ? T(0 - written(a)) : a / b);
  HEED_FORMULA(op == "rem", b == 0 || (b + 1 == 0 && T(-1) < 0) ? T{} : a % b);
  HEED_FORMULA(op == "min", std::min(a, b));
  HEED_FORMULA(op == "max", std::max(a, b));
  HEED_FORMULA(op == "abs", std::max(a, T(0 - written(a))));
  HEED_FORMULA(op == "bfe", (c & 0xff) == 0 ? T{} : extended<T>(a >> (b & 63), std::min<int>(c & 0xff, 64)));
  // The shift's count has 32 bits, whatever the type.
  if (op == "shl" || op == "shr") {
    return [d = in.slot(0), a = in.slot(1), b = in.slot(2), bits, is_left = op == "shl"](Warp& warp) {
      const Lanes &values = warp[a], &counts = warp[b];
      warp.set(d, [&, bits, is_left](int i) {
        const uint64_t count = std::min<uint64_t>(counts[i] & UINT32_MAX, 64), part = count / 2;
        return is_left ? values[i] << part << (count - part)
                       : read<T>(values[i], bits) >> part >> (count - part);
      });
    };
  }
  if constexpr (std::is_unsigned_v<T>) {
    const auto funnel = [=](uint64_t count) { return std::min(count & shift_mask, most_shift); };
    HEED_FORMULA(op == "and", a & b);
    HEED_FORMULA(op == "or", a | b);
    HEED_FORMULA(op == "xor", a ^ b);
    HEED_FORMULA(op == "not", ~a);
    HEED_FORMULA(op == "popc", std::popcount(a));
    HEED_FORMULA(op == "clz", std::countl_zero(a) - (64 - bits));
    HEED_FORMULA(op == "brev", reversed(a, bits));
    HEED_FORMULA(op == "bfind" && in.has("shiftamt"), a == 0 ? -1 : std::countl_zero(a) - (64 - bits));
    HEED_FORMULA(op == "bfind", 63 - std::countl_zero(a));
    HEED_FORMULA(op == "bfi", b ^ ((b ^ a << (c & 63)) & low_ones(d & 0xff) << (c & 63)));
    HEED_FORMULA(op == "bmsk" && in.has("clamp"), a < 32 ? low_ones(b) << a : 0);
    HEED_FORMULA(op == "prmt" && in.words.size() == 2, permuted(b << 32 | a, c));
    HEED_FORMULA(op == "shf" && in.has("l"), (b << 32 | a) << funnel(c) >> 32);
    HEED_FORMULA(op == "shf", (b << 32 | a) >> funnel(c));
  }
  return {};
}

template <class T>
Step floating(const Instruction& in) {
  const std::string& op = in.name();
  if (op == "setp") return comparison<T>(in);
  HEED_FORMULA(op == "add", a + b);
  HEED_FORMULA(op == "sub", a - b);
  HEED_FORMULA(op == "mul", a * b);
  HEED_FORMULA(op == "fma" || op == "mad", std::fma(a, b, read<T>(c, 0)));
  // An approximate quotient is a product with the reciprocal, which is 0 past 2^126.
  HEED_FORMULA(op == "div" && in.has("approx"), a * (std::abs(b) > 0x1p126F ? T{} : 1 / b));
  HEED_FORMULA(op == "div", a / b);
  HEED_FORMULA(op == "rcp", 1 / a);
  HEED_FORMULA(op == "neg", -a);
  HEED_FORMULA(op == "abs", std::abs(a));
  HEED_FORMULA(op == "min" && !in.has("NaN"), a < b || b != b ? a : b);
  HEED_FORMULA(op == "max" && !in.has("NaN"), a > b || b != b ? a : b);
  HEED_FORMULA(op == "copysign", std::copysign(b, a));
  HEED_FORMULA(op == "sqrt", std::sqrt(a));
  HEED_FORMULA(op == "rsqrt", 1 / std::sqrt(a));
  HEED_FORMULA(op == "ex2", std::exp2(a));
  HEED_FORMULA(op == "lg2", std::log2(a));
  HEED_FORMULA(op == "sin", std::sin(a));
  HEED_FORMULA(op == "cos", std::cos(a));
  HEED_FORMULA(op == "tanh", narrowed(std::tanh(a), Format::tf32));  // The hardware's is good to 2^-11.
  return {};
}

template <class T>
Step conversion_from(const Instruction& in) {
  const Type to = in.type();
  const bool rounds = in.has("rni") || in.has("rzi") || in.has("rmi") || in.has("rpi");
  if constexpr (std::is_integral_v<T>) {
    HEED_FORMULA(to.is_signed() && !in.has("sat"), extended<int64_t>(a, to.bits));
    HEED_FORMULA(to.is_integer() && !in.has("sat"), extended<uint64_t>(a, to.bits));
  } else if (to.is_integer()) {
    const long double end = std::ldexp(1.0L, to.bits - (to.is_signed() ? 1 : 0));
    const long double low = to.is_signed() ? -end : 0;
    HEED_FORMULA(true,
                 a != a ? 0 : written(static_cast<__int128_t>(std::clamp(std::nearbyintl(a), low, end - 1))));
  } else {
    HEED_FORMULA(rounds, std::nearbyint(a));
  }
  HEED_FORMULA(to.name == "f64", static_cast<double>(a));
  HEED_FORMULA(to.name == "f32", static_cast<float>(a));
  if (to.is_integer()) return {};
  const Format format = format_of(to.name);
  HEED_FORMULA(to.name.ends_with("x2"), narrowed(a, format) << to.bits / 2 | narrowed(b, format));
  HEED_FORMULA(true, narrowed(a, format));
}

Step conversion(const Instruction& in) {
  using T = uint64_t;
  const Type from = in.types().back();
  if (from.is_integer()) return from.is_signed() ? conversion_from<int64_t>(in) : conversion_from<T>(in);
  if (from.name == "f32") return conversion_from<float>(in);
  if (from.name == "f64") return conversion_from<double>(in);
  const Format format = format_of(from.name);
  HEED_FORMULA(in.type().name == "f32", widened(a, format));
  HEED_FORMULA(in.type().name == "f16x2", narrowed(widened(a >> 8, format), Format::f16) << 16 |
                                              narrowed(widened(a, format), Format::f16));
  return {};
}

// It also packs and unpacks. All 64 bits move, so that a wgmma's result stays marked.
Step move(const Instruction& in) {
  const std::vector<int> to = in.operands[0].slots, from = in.operands[1].slots;
  if (to.size() == from.size())
    return [d = to[0], a = from[0]](Warp& warp) { warp.set(d, [&x = warp[a]](int i) { return x[i]; }); };
  const int bits = in.type().bits / static_cast<int>(to.size() * from.size());
  return [=](Warp& warp) {
    Lanes whole = from.size() == 1 ? warp[from[0]] : Lanes{};
    for (size_t part = 0; from.size() > 1 && part < from.size(); ++part) {
      for (int i = 0; i < 32; ++i) whole[i] |= extended<uint64_t>(warp[from[part]][i], bits) << part * bits;
    }
    for (size_t part = 0; part < to.size(); ++part)
      warp.set(to[part], [&](int i) { return whole[i] >> part * bits; });
  };
}

Step plain(const Instruction& in) {
  using T = uint64_t;
  if (in.name() == "cvt") return in.has("relu") ? Step() : conversion(in);
  HEED_FORMULA(in.name() == "selp", (c & 1) != 0 ? a : b);
  const Type type = in.type();
  if (type.name == "f32") return floating<float>(in);
  if (type.name == "f64") return floating<double>(in);
  if (!type.is_integer() && type.name != "pred") return {};
  return type.is_signed() ? integer<int64_t>(in) : integer<T>(in);
}

#undef HEED_FORMULA

// Follows a step with a change to its fp32 result.
template <class Change>
Step then(const Step& step, int slot, const Change& change) {
  return [=](Warp& warp) {
    step(warp);
    warp.set(slot, [&, &x = warp[slot]](int i) { return bits_of(change(float_of(x[i]))); });
  };
}

}  // namespace

Step decode_arithmetic(Instruction& in) {
  if (in.name() == "mov") return move(in);
  if (in.types().empty() || in.operands.size() < 2 || in.operands[0].slots.size() != 1) return {};
  Step step = plain(in);
  if (!step) return {};
  in.reads_floats = in.types().back().name == "f32";
  if (in.type().name == "f32" && in.name() != "setp") {
    if (in.has("ftz"))
      step = then(step, in.slot(0), [](float x) { return std::abs(x) < FLT_MIN ? x * 0 : x; });
    if (in.has("sat")) step = then(step, in.slot(0), [](float x) { return x > 0 ? std::min(x, 1.0F) : 0; });
  }
  for (const auto& [word, mode] : {std::pair{"rz", FE_TOWARDZERO}, {"rm", FE_DOWNWARD}, {"rp", FE_UPWARD}}) {
    if (!in.has(word) && !in.has(word + std::string("i"))) continue;
    return [step, rounding = mode](Warp& warp) {
      std::fesetround(rounding);
      step(warp);
      std::fesetround(FE_TONEAREST);
    };
  }
  return step;
}

}  // namespace heed::emulator
