// The spine, which docs/architecture.md lists, reaches attention kinds, optimizers and tasks only through
// their registries.
#include <gtest/gtest.h>

#include <fstream>

#include "core/text.h"
#include "layers/attention/registry.h"
#include "train/config/config.h"

namespace heed::test {
namespace {

namespace fs = std::filesystem;

// The starts of its paths.
constexpr std::string_view kSpine =
    "core/ kernels/launch.h kernels/map.h kernels/matmul.h kernels/step_guard.h layers/ops/gradient. "
    "layers/ops/general. layers/ops/fused. layers/ops/low_rank. layers/parameters. layers/modules.h "
    "layers/model.h layers/options.h layers/keys. layers/attention/attention. layers/attention/registry.h "
    "layers/attention/sublayer. layers/transformer. layers/pieces. data/dataset.h data/loader. train/config/ "
    "train/optimizers/optimizer. train/step/ "
    "train/tasks/task. train/run/checkpoint.h train/run/folder.h train/loop/ train/commands/train.cpp";

// The default kind, as heed 0.1 published it.
bool is_exception(const fs::path& file, const std::string& name) {
  return file == "layers/options.h" && name == "flash";
}

// In lower case, without comments. kernels/adamw.h also has the layout of every optimizer's flat buffers.
std::string code_of(const fs::path& file) {
  std::ifstream in(file);
  std::string code;
  for (std::string line; std::getline(in, line);) {
    if (line != R"(#include "kernels/adamw.h")") code += line.substr(0, line.find("//")) + '\n';
  }
  return lowercase(code);
}

TEST(Spine, NamesNoKindOfAttentionOptimizerOrTask) {
  std::vector<std::string> names;
  for (const auto& kind : builtin_kinds<AttentionKind>()) names.push_back(kind.name);
  for (const auto& kind : builtin_kinds<OptimizerKind>()) names.push_back(kind.name);
  for (const auto& kind : builtin_kinds<TaskKind>()) names.push_back(kind.name);

  std::istringstream starts{std::string(kSpine)};
  for (std::string start; starts >> start;) {
    int files = 0;
    for (const fs::path& file : fs::directory_iterator(fs::path(start).parent_path())) {
      if (!file.native().starts_with(start)) continue;
      ++files;
      const std::string code = code_of(file);
      for (const std::string& name : names) {
        const bool is_ordinary_word = is_among(name, {"full", "delta"});  // which counts only in quotes
        const bool names_it = code.find(is_ordinary_word ? '"' + name + '"' : name) != std::string::npos;
        EXPECT_TRUE(!names_it || is_exception(file, name)) << file << " names " << name;
      }
    }
    EXPECT_GT(files, 0) << start;
  }
}

}  // namespace
}  // namespace heed::test
