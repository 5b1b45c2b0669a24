// How attention kinds, optimizers and tasks plug in. docs/extending.md shows one of each.
#pragma once

#include <algorithm>
#include <any>
#include <map>
#include <string>
#include <typeindex>
#include <vector>

#include "core/error.h"

namespace heed {

// heed's own entries. The build writes this function from the files in their folder (cmake/folder.cmake).
template <class Kind>
std::vector<Kind> builtin_kinds();

// The kinds of one thing, by name: the built-in ones first, then those that the program has added.
template <class Kind>
class Registry {
 public:
  static const std::vector<Kind>& all() { return entries(); }
  static bool is_builtin(const Kind& kind) { return &kind - all().data() < builtin_count; }

  static const Kind& at(const std::string& name) {
    const auto kind = std::ranges::find(all(), name, &Kind::name);
    require(kind != all().end(), "no ", Kind::kNoun, " is named '", name, "'");
    return *kind;
  }

  // Call it before any config is read.
  static void add(Kind kind) {
    require(std::ranges::count(all(), kind.name, &Kind::name) == 0, "the ", Kind::kNoun, " '", kind.name,
            "' is already registered");
    entries().push_back(std::move(kind));
  }

 private:
  static std::vector<Kind>& entries() {
    static std::vector<Kind> kinds = [] {
      std::vector<Kind> builtin = builtin_kinds<Kind>();
      builtin_count = std::ssize(builtin);
      return builtin;
    }();
    return kinds;
  }

  static inline int64_t builtin_count = 0;
};

// Holds the structs in which kinds, optimizers and tasks keep their own options, one of each type. A struct
// that was never written has its defaults.
class OwnOptions {
 public:
  template <class Options>
  Options& get() {
    return std::any_cast<Options&>(structs_.try_emplace(typeid(Options), Options()).first->second);
  }

  template <class Options>
  const Options& get() const {
    static const Options defaults = {};
    const auto found = structs_.find(typeid(Options));
    return found == structs_.end() ? defaults : std::any_cast<const Options&>(found->second);
  }

 private:
  std::map<std::type_index, std::any> structs_;
};

}  // namespace heed
