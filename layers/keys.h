// How an attention kind, an optimizer or a task declares a config key. A key binds a name to a field, whose
// initial value is the default. Nothing here knows YAML: train/config/ reads and prints it.
#pragma once

#include <array>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace heed::config {

struct Source {
  std::string name;              // of the file or the override, for messages
  std::filesystem::path folder;  // where its relative paths start
  bool has_lines = true;
};

// What the user wrote for a key, and where.
struct Value {
  enum class Kind : uint8_t { null, plain, string, list, map };  // plain may be a number or a boolean

  Kind kind = Kind::null;
  std::string text;
  std::vector<Value> items;
  std::string key;  // of an item of a map
  std::shared_ptr<const Source> source;
  int line = 0;
  bool aliased = false;  // a top-level entry that an alias refers to

  bool is_scalar() const { return kind == Kind::plain || kind == Kind::string; }
  const Value* find(std::string_view name) const;
  std::vector<Value> as_list() const { return kind == Kind::list ? items : std::vector{*this}; }
  std::string origin() const;  // "file:line"
  std::optional<double> number() const;
};

// How heed treats a key. A key with no traits defines the run, so changing it needs a new run.dir.
using Traits = unsigned;
inline constexpr Traits kNoTraits = 0;
inline constexpr Traits kResumable = 1 << 0;   // a run goes on when it changes
inline constexpr Traits kUnnamed = 1 << 1;     // it is left out of the run folder's default name
inline constexpr Traits kInherited = 1 << 2;   // model.from supplies it
inline constexpr Traits kStructural = 1 << 3;  // it defines the model: `eval` and `predict` keep it
inline constexpr Traits kLocked = 1 << 4;      // it must stay as model.from has it
inline constexpr Traits kPerRank = 1 << 5;     // ranks may differ in it
inline constexpr Traits kDataFiles = 1 << 6;   // its paths are judged by their content, so they may move
inline constexpr Traits kTiedToData = 1 << 7;  // a new data.path drops it
inline constexpr Traits kSplitsData = 1 << 8;  // it decides which examples are held out
inline constexpr Traits kSticky = 1 << 9;      // where the config leaves it open, a stored run keeps its own
inline constexpr Traits kIncidental = kResumable | kUnnamed;  // it changes only speed, rounding or output
inline constexpr Traits kOfModel = kInherited | kStructural;

inline constexpr std::string_view kAttention = "model.attention";
inline constexpr int64_t kMaxContext = 1 << 22;

// Whether the key is model.attention or one of its options, as model.attention_pooling is not.
inline bool is_of_attention(const std::string& name) { return (name + '.').starts_with("model.attention."); }

struct Key {
  std::string name;  // in full, such as optimizer.lr or model.attention.window
  Traits traits;
  std::function<bool(const Value&)> read;  // false if the value is not as expected
  std::function<Value()> write;
  std::function<std::string()> expected;  // "a whole number from 1 to 8"
  std::vector<std::string> words;         // what a misspelt value may have meant
  std::function<void()> derive;           // if set, gives the default from earlier keys; null asks for it too

  bool has(Traits wanted) const { return (traits & wanted) == wanted; }
};
using Keys = std::vector<Key>;

// The types of keys. Each reads a value, or gives nothing if it is not as expected, and writes it back.

// One item, or a list of them. Nothing if an item is not as `type` expects.
template <class Type>
auto read_list(const Type& type, const Value& value) {
  std::optional<std::vector<typename decltype(type.read(value))::value_type>> items(std::in_place);
  for (const Value& item : value.as_list()) {
    const auto one = type.read(item);
    if (!one) return decltype(items)();
    items->push_back(*one);
  }
  return items;
}

// Null if there is no item.
template <class Type>
Value write_list(const auto& items) {
  Value list{.kind = items.empty() ? Value::Kind::null : Value::Kind::list};
  for (const auto& item : items) list.items.push_back(Type::write(item));
  return list;
}

struct Count {
  int64_t min, max;

  std::string expected() const;
  std::optional<int64_t> read(const Value& value) const;
  static Value write(uint64_t count);
};

struct Number {
  double min, max;
  bool with_min = true, with_max = true;

  std::string expected() const;
  std::optional<double> read(const Value& value) const;
  static Value write(double number);
};

inline constexpr Number kShare{.min = 0, .max = 1, .with_max = false};
inline constexpr Number kPositive{.min = 0, .max = 1e6, .with_min = false};
inline constexpr Number kNonNegative{0, 1e38};  // fits a float

struct TwoShares {
  static std::string expected() { return "a list of two, each " + kShare.expected(); }
  static std::optional<std::array<double, 2>> read(const Value& value);
  static Value write(const std::array<double, 2>& shares) { return write_list<Number>(shares); }
};

// One count, a list with one for each axis, or null.
struct PerAxis {
  Count count;

  std::string expected() const { return count.expected() + ", or one for each axis, or null"; }
  std::optional<std::vector<int64_t>> read(const Value& value) const;
  static Value write(const std::vector<int64_t>& counts);
};

struct Flag {
  static std::string expected() { return "true or false"; }
  static std::optional<bool> read(const Value& value);
  static Value write(bool flag);
};

// Whatever is written, be it `no` or `1`.
struct Text {
  static std::optional<std::string> read(const Value& value) {
    return value.is_scalar() ? std::optional(value.text) : std::nullopt;
  }
  static Value write(const std::string& text) { return {.kind = Value::Kind::string, .text = text}; }
};

// One of some words, in any case.
struct Word {
  std::vector<std::string> words;

  std::string expected() const;
  std::optional<std::string> read(const Value& value) const;
  static Value write(const std::string& word) { return Text::write(word); }
};

// The words name the enumerators in order.
template <class Enum>
struct Choice : Word {
  std::optional<Enum> read(const Value& value) const {
    const std::optional<std::string> word = Word::read(value);
    for (size_t i = 0; i < words.size(); ++i) {
      if (words[i] == word) return static_cast<Enum>(i);
    }
    return std::nullopt;
  }
  Value write(Enum choice) const { return Word::write(words[static_cast<size_t>(choice)]); }
};

// A type that may also be left open, by null or by `word`.
template <class Type>
struct Optional {
  Type type;
  std::string word = "null";

  std::string expected() const { return type.expected() + ", or " + word; }
  auto read(const Value& value) const -> std::optional<decltype(type.read(value))> {
    const auto result = type.read(value);
    if (!result && value.kind != Value::Kind::null && !Word{{word}}.read(value)) return std::nullopt;
    return std::make_optional(result);
  }
  Value write(const auto& held) const {
    if (held) return type.write(*held);
    return word == "null" ? Value{} : Word::write(word);
  }
};

// By default a key of the model is kOfModel, an option of attention kInherited, and any other has no traits.
template <class Field, class Type>
Key key(const std::string& name, Field& field, const Type& type, std::optional<Traits> traits = {}) {
  const auto read = [&field, type](const Value& value) {
    auto result = type.read(value);
    if (result) field = std::move(*result);
    return result.has_value();
  };
  const Traits usual = is_of_attention(name) ? kInherited : name.starts_with("model.") ? kOfModel : 0;
  Key result = {name, traits.value_or(usual), read, [&field, type] { return type.write(field); },
                [type] { return type.expected(); }};
  if constexpr (std::derived_from<Type, Word>) result.words = type.words;
  return result;
}

// A key whose default is what `derive` returns, once the keys before it have been read.
template <class Field, class Type, class Derive>
Key derived(const std::string& name, Field& field, const Type& type, Derive derive,
            std::optional<Traits> traits = {}) {
  Key result = key(name, field, type, traits);
  result.derive = [&field, derive] { field = derive(); };
  return result;
}

}  // namespace heed::config
