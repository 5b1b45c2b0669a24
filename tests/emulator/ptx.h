// A kernel's PTX, parsed. The meaning of each instruction is from NVIDIA's "Parallel Thread Execution ISA".
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace heed::emulator {

// A register of a warp. A narrower value is extended to 64 bits, and a predicate is 0 or 1.
struct alignas(64) Lanes : std::array<uint64_t, 32> {};

struct Warp;
using Step = std::function<void(Warp&)>;

struct Type {
  std::string_view name;
  int bits;

  bool is_signed() const { return name[0] == 's'; }
  bool is_integer() const { return name.size() <= 3 && name.find_first_of("sub") == 0; }
};

// A slot from 0 up is a register, and a negative one is the constant at its complement.
struct Operand {
  std::vector<int> slots;  // several for {a, b}, a|b and [map, {x, y}]
  int64_t offset = 0;      // of an address
  bool is_negated = false;

  int slot() const { return slots.at(0); }
};

struct Instruction {
  std::string text;
  std::vector<std::string> words;  // the opcode, cut at its dots
  std::vector<Operand> operands;
  Operand guard;              // without slots, it always runs
  int target = -1;            // of a branch
  int members = INT32_MIN;    // the slot with the mask of lanes that must run it together, if any
  bool reads_floats = false;  // so it may not see a wgmma's unfinished result
  Step step;

  const std::string& name() const { return words[0]; }
  bool has(std::string_view word) const;
  std::vector<Type> types() const;
  Type type() const { return types().at(0); }
  int slot(int operand) const { return operands.at(operand).slot(); }
};

inline constexpr int kSharedBase = 1024;  // as on Hopper, which reserves that much of each block's
// These have the first registers.
inline constexpr std::array kSpecialRegisters = {
    "%tid.x",   "%tid.y",   "%tid.z",    "%ntid.x",   "%ntid.y",   "%ntid.z", "%ctaid.x",
    "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z", "%laneid", "%lanemask_le"};

struct Kernel {
  struct Parameter {
    int offset, bytes;
  };

  std::string name;
  std::vector<Instruction> instructions;
  std::vector<Lanes> constants;
  std::vector<Parameter> parameters;
  char* arguments = nullptr;  // where a launch puts them
  int registers = 0, most_threads = 1024;
  int static_shared_bytes = 0, local_bytes = 0;
};

// The PTX of one source file. Its kernels are parsed when they are first asked for.
class Module {
 public:
  explicit Module(std::string_view text) : text_(text) {}

  const Kernel& kernel(const std::string& name);
  int arch() const;

 private:
  friend class Parser;

  std::string_view text_;
  std::map<std::string, Kernel> kernels_;
  std::map<std::string, char*> globals_;
};

// Each returns an empty step for an instruction that is not of its kind.
Step decode_arithmetic(Instruction& in);
Step decode_memory(Instruction& in);
Step decode_synchronization(Instruction& in);
Step decode_matrix(Instruction& in);

}  // namespace heed::emulator
