#include "tests/emulator/ptx.h"

#include <algorithm>
#include <unordered_map>

#include "core/portable.h"
#include "tests/emulator/machine.h"

namespace heed::emulator {
namespace {

constexpr const char* kSpace = " \t\n";
constexpr int kMostArgumentBytes = 32764;  // from CUDA 12.1 on

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> words;
  for (size_t begin = 0; (begin = text.find_first_not_of(separators, begin)) != std::string::npos;) {
    words.emplace_back(text.substr(begin, text.find_first_of(separators, begin) - begin));
    begin += words.back().size();
  }
  return words;
}

// As in `.shared .align 16 .b8 name[64]`, or `.global .u32 name = 1`.
struct Variable {
  std::string name;
  int alignment, element_bytes = 1, bytes;
  std::vector<std::string> values;

  explicit Variable(std::string_view text) {
    const size_t equals = std::min(text.find('='), text.size());
    const std::vector<std::string> words = split(text.substr(0, equals), " \t\n[]");
    values = split(text.substr(equals), "={}, \t\n");
    const bool is_array = std::isdigit(words.back()[0]) != 0;
    name = words[words.size() - (is_array ? 2 : 1)];
    for (const std::string& word : words) {
      if (word[0] == '.' && word.size() > 2 && std::isdigit(word[2]) != 0)
        element_bytes = std::stoi(word.substr(2)) / 8;
    }
    bytes = element_bytes * (is_array ? std::stoi(words.back()) : 1);
    const auto align = std::ranges::find(words, ".align");
    alignment = align == words.end() ? element_bytes : std::stoi(align[1]);
  }

  int place_after(int& used) const {
    const auto offset = static_cast<int>(round_up(used, alignment));
    used = offset + bytes;
    return offset;
  }
};

uint64_t number_of(const std::string& word) {
  const bool is_float = word.starts_with("0f") || word.starts_with("0d");
  return is_float ? std::stoull(word.substr(2), nullptr, 16) : std::stoull(word, nullptr, 0);
}

}  // namespace

class Parser {
 public:
  Parser(Module& module, Kernel& kernel) : module_(module), kernel_(kernel) {
    for (const char* name : kSpecialRegisters) slots_[name] = kernel.registers++;
    const std::string_view text = module.text_;
    const size_t entry = text.find(".entry " + kernel.name + "(");
    check(entry != std::string::npos, "there is no PTX for ", kernel.name);
    const size_t open = text.find('(', entry), close = text.find(')', open), body = text.find('{', close);
    read_parameters(text.substr(open + 1, close - open - 1));
    const std::vector<std::string> bounds = split(text.substr(close + 1, body - close - 1), ", \t\n");
    if (!bounds.empty() && bounds[0] == ".maxntid") kernel.most_threads = std::stoi(bounds[1]);
    read_body(text.substr(body + 1));
    kernel.static_shared_bytes = static_cast<int>(round_up(kernel.static_shared_bytes, dynamic_alignment_));
    for (const int slot : dynamic_) kernel.constants[~slot].fill(kSharedBase + kernel.static_shared_bytes);
    for (const auto& [index, label] : branches_) kernel.instructions[index].target = labels_.at(label);
    for (Instruction& in : kernel.instructions) decode(in);
  }

 private:
  int add_constant(uint64_t value) {
    kernel_.constants.emplace_back().fill(value);
    return -static_cast<int>(kernel_.constants.size());
  }

  void read_parameters(std::string_view list) {
    kernel_.arguments = allocate(kMostArgumentBytes);
    int used = 0;
    for (const std::string& text : split(list, ",")) {
      if (text.find(".param") == std::string::npos) continue;
      const Variable variable(text);
      const int offset = variable.place_after(used);
      check(used <= kMostArgumentBytes, kernel_.name, " has too many bytes of arguments");
      kernel_.parameters.push_back({offset, variable.bytes});
      slots_[variable.name] = add_constant(reinterpret_cast<uintptr_t>(kernel_.arguments + offset));
    }
  }

  int declare(std::string_view text) {
    const Variable variable(text);
    int& slot = slots_[variable.name];
    if (text.starts_with(".extern .shared")) {
      dynamic_alignment_ = std::max(dynamic_alignment_, variable.alignment);
      return slot = dynamic_.emplace_back(add_constant(0));
    }
    if (text.find(".shared") != std::string::npos)
      return slot = add_constant(kSharedBase + variable.place_after(kernel_.static_shared_bytes));
    if (text.starts_with(".local")) return slot = add_constant(variable.place_after(kernel_.local_bytes));
    if (text.starts_with(".param"))  // of a call
      return slot = add_constant(kLocalWindow << 32 | variable.place_after(kernel_.local_bytes));
    char*& memory = module_.globals_[variable.name];
    if (memory == nullptr) {
      std::memset(memory = allocate(variable.bytes), 0, variable.bytes);
      for (size_t i = 0; i < variable.values.size(); ++i) {
        const uint64_t value = number_of(variable.values[i]);
        std::memcpy(memory + i * variable.element_bytes, &value, variable.element_bytes);
      }
    }
    return slot = add_constant(reinterpret_cast<uintptr_t>(memory));
  }

  int slot_of(const std::string& word) {
    if (const auto found = slots_.find(word); found != slots_.end()) return found->second;
    if (word[0] == '-' || std::isdigit(word[0]) != 0) return slots_[word] = add_constant(number_of(word));
    if (word == "WARP_SZ") return slot_of("32");
    if (word[0] == '%' || word == "_") {
      check(word.find("id") == std::string::npos && !word.starts_with("%lanemask"), word, " is not emulated");
      return slots_[word] = kernel_.registers++;
    }
    // A variable of the module is declared before its first use.
    const std::string_view text = module_.text_;
    const size_t place = std::min(text.find(" " + word + "["), text.find(" " + word + ";"));
    check(place != std::string::npos, word, " is not declared");
    const size_t line = text.rfind('\n', place) + 1;
    return declare(text.substr(line, text.find(';', place) - line));
  }

  Operand read_operand(std::string_view text) {
    Operand operand = {.is_negated = text.find('!') != std::string::npos};
    if (const size_t plus = text.find('+'); plus != std::string::npos) {
      operand.offset = std::stoll(std::string(text.substr(plus + 1)));
      text = text.substr(0, plus);
    }
    for (const std::string& word : split(text, "[]{}|!@, \t\n")) operand.slots.push_back(slot_of(word));
    return operand;
  }

  // Inline PTX uses the same label in many scopes.
  std::string label_of(const std::string& name) const {
    return function_ + name + (name[0] == '$' ? "" : std::to_string(scopes_.back()));
  }

  void read_instruction(std::string_view text) {
    Instruction in = {.text = std::string(text)};
    const auto take_word = [&] {
      const std::string_view word = text.substr(0, text.find_first_of(kSpace));
      text.remove_prefix(std::min(text.find_first_not_of(kSpace, word.size()), text.size()));
      return word;
    };
    if (text[0] == '@') in.guard = read_operand(take_word());
    in.words = split(take_word(), ".");
    if (in.name() == "ret" && !function_.empty()) in.words = {"bra"}, text = "$end";
    if (in.name() == "bra") {
      branches_.emplace_back(kernel_.instructions.size(), label_of(split(text, kSpace).at(0)));
      text = {};
    }
    int depth = 0;
    for (size_t begin = 0, end = 0; begin < text.size(); ++end) {
      const char c = end < text.size() ? text[end] : ',';
      depth += (c == '[' || c == '{' ? 1 : 0) - (c == ']' || c == '}' ? 1 : 0);
      if (c != ',' || depth > 0) continue;
      in.operands.push_back(read_operand(text.substr(begin, end - begin)));
      begin = end + 1;
    }
    kernel_.instructions.push_back(std::move(in));
  }

  void read_body(std::string_view text) {
    scopes_.push_back(0);
    for (size_t at = 0, depth = scopes_.size(); scopes_.size() >= depth; ++at) {
      at = text.find_first_not_of(kSpace, at);
      const std::string_view rest = text.substr(at);
      const size_t word = rest.find_first_of(":;. \t\n");
      if (rest.starts_with("//")) {
        at += rest.find('\n');
      } else if (rest[0] == '{') {
        scopes_.push_back(at);
      } else if (rest[0] == '}') {
        scopes_.pop_back();
      } else if (rest[word] == ':') {
        labels_[label_of(std::string(rest.substr(0, word)))] = static_cast<int>(kernel_.instructions.size());
        at += word;
      } else {
        const std::string_view statement = rest.substr(0, rest.find(';'));
        at += statement.size();
        read_statement(statement);
      }
    }
  }

  void read_statement(std::string_view text) {
    if (text.starts_with(".reg")) {
      for (const std::string& word : split(text, ", \t\n")) {
        if (word[0] != '.' && word[0] != '%') slots_.try_emplace(word, kernel_.registers++);
      }
    } else if (text.starts_with(".shared") || text.starts_with(".local") || text.starts_with(".param")) {
      declare(text);
    } else if (text.starts_with("call")) {
      inline_call(text);
    } else if (!text.empty() && !text.starts_with(".pragma")) {
      read_instruction(text);
    }
  }

  // As in `call.uni (result), name, (a, b)`. The function's body takes its place, with names of its own.
  void inline_call(std::string_view call) {
    const std::vector<std::string> words = split(call, "(), \t\n");
    const auto name = std::ranges::find_if(words.begin() + 1, words.end(),
                                           [&](const auto& word) { return !slots_.contains(word); });
    const std::string_view text = module_.text_;
    const size_t header = text.rfind(".func", text.rfind(' ' + *name + '(')), body = text.find('{', header);
    std::unordered_map<std::string, int> own;
    for (const char* special : kSpecialRegisters) own[special] = slots_[special];
    auto argument = words.begin();
    for (const std::string& part : split(text.substr(header, body - header), "(),")) {
      if (part.find(".param") == std::string::npos) continue;
      if (++argument == name) ++argument;
      own[Variable(part).name] = slots_.at(*argument);
    }
    std::swap(own, slots_);
    const std::string caller = std::exchange(function_, std::to_string(kernel_.instructions.size()));
    read_body(text.substr(body + 1));
    labels_[label_of("$end")] = static_cast<int>(kernel_.instructions.size());
    function_ = caller, slots_ = std::move(own);
  }

  void decode(Instruction& in) {
    if (in.target >= 0) return;
    if (in.has("aligned") || (in.name() == "bar" && !in.has("warp"))) in.members = slot_of("-1");
    for (const auto decoder : {decode_arithmetic, decode_memory, decode_synchronization, decode_matrix}) {
      if (!in.step) in.step = decoder(in);
    }
    if (!in.step) in.step = [](Warp&) { throw Error("this instruction is not emulated"); };
  }

  Module& module_;
  Kernel& kernel_;
  std::unordered_map<std::string, int> slots_, labels_;
  std::vector<std::pair<size_t, std::string>> branches_;
  std::vector<size_t> scopes_;
  std::string function_;      // names the call that is being inlined
  std::vector<int> dynamic_;  // the slots that name dynamic shared memory
  int dynamic_alignment_ = 16;
};

bool Instruction::has(std::string_view word) const { return std::ranges::find(words, word) != words.end(); }

std::vector<Type> Instruction::types() const {
  static const std::map<std::string, int> kBits = {
      {"pred", 1},    {"b8", 8},      {"u8", 8},   {"s8", 8},   {"e4m3", 8},  {"e5m2", 8},
      {"b16", 16},    {"u16", 16},    {"s16", 16}, {"f16", 16}, {"bf16", 16}, {"e4m3x2", 16},
      {"e5m2x2", 16}, {"b32", 32},    {"u32", 32}, {"s32", 32}, {"f32", 32},  {"tf32", 32},
      {"f16x2", 32},  {"bf16x2", 32}, {"b64", 64}, {"u64", 64}, {"s64", 64},  {"f64", 64}};
  std::vector<Type> found;
  for (const std::string& word : words) {
    if (const auto type = kBits.find(word); type != kBits.end()) found.push_back({type->first, type->second});
  }
  return found;
}

const Kernel& Module::kernel(const std::string& name) {
  if (!kernels_.contains(name)) {
    Kernel parsed = {.name = name};
    const Parser parser(*this, parsed);
    kernels_[name] = std::move(parsed);
  }
  return kernels_[name];
}

int Module::arch() const { return std::stoi(std::string(text_.substr(text_.find(".target sm_") + 11, 4))); }

}  // namespace heed::emulator
