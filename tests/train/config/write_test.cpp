#include <nlohmann/json.hpp>
#include <set>

#include "fixture.h"
#include "layers/attention/registry.h"
#include "train/config/keys.h"

namespace heed::test {
namespace {

namespace fs = std::filesystem;
using ConfigWrite = ConfigFiles;

TEST_F(ConfigWrite, TheResolvedConfigLoadsAsItself) {
  const std::string odd = "a \"b\" \\ #c: {d} \t\n\x1b é \xff";
  for (const std::string length : {"steps=7", "epochs=0.30000000000000004"}) {
    Config config =
        load("", {length, "lr=1.2345678901234567e-7", "attention=[full, {scale: 1e-5}]", "micro_batch=2",
                  "validation=" + odd, "download=no", "seed=9223372036854775807", "test=0.25"});
    if (config.train.epochs) config.train.steps = 99;
    const Config again = load_config(write("moved/config.yaml", config_yaml(config)));
    EXPECT_EQ(config_yaml(again), config_yaml(config));
    EXPECT_EQ(again.optimizer.lr, 1.2345678901234567e-7);
    EXPECT_EQ(again.train.epochs, config.train.epochs);
    EXPECT_EQ(again.data.validation.paths, Words{fs::current_path() / odd});
    EXPECT_NE(config_yaml(config).find("download: \"no\""), std::string::npos);
  }
}

TEST_F(ConfigWrite, JsonKeepsTheTypes) {
  const Config config = load("", {"lr=2e-5", "download=1"});
  const auto json = config_json(config);
  EXPECT_EQ(json["task"], "language");
  EXPECT_EQ(json["optimizer"]["lr"], 2e-5);
  EXPECT_EQ(json["optimizer"]["betas"][1], 0.99);
  EXPECT_EQ(json["data"]["download"], "1");
  EXPECT_TRUE(json["model"]["layers"].is_number_integer());
  EXPECT_EQ(
      attention_json(config.model.attention[0]).dump(),
      R"({"kind":"flash","causal":true,"dropout":0,"scale":null,"window":null,"bias":"none","memory":0,)"
      R"("softcap":null,"sinks":false,"gate":false,"rotary":1,"convolution":0})");
}

TEST_F(ConfigWrite, OnlyKeysThatChangeTheResultMakeAnotherRun) {
  const Config before = load("", {"test=here"});
  EXPECT_TRUE(run_differences(before, load("", {"test=[there]", "path=moved", "dir=b", "device=cpu",
                                                "workers=0", "recompute=on", "micro_batch=1", "epochs=3",
                                                "order=random", "log_every=1", "tokens=1"}))
                  .empty());
  Words found;
  for (const auto& [key, was, is] : run_differences(before, load("", {"test=0.2", "batch=4"}))) {
    found.push_back(message(key, ' ', was.starts_with('"') ? "path" : was, ' ', is));
  }
  EXPECT_EQ(found, (Words{"train.batch 16 4", "data.test path 0.2"}));
}

TEST_F(ConfigWrite, TheDefaultFolderNamesTheOverridesThatChangeTheResult) {
  const auto name = [&](const Words& overrides) {
    const fs::path dir = load("", overrides).run.dir;
    EXPECT_EQ(dir.parent_path(), fs::current_path() / "runs");
    return dir.filename().string();
  };
  EXPECT_EQ(name({"workers=0", "device=cpu", "attention=flash", "layers=4"}), "my");
  EXPECT_EQ(name({"model.attention=Full"}), "my-attention_full");
  EXPECT_EQ(name({"lr=3e-4", "attention=full"}), "my-attention_full-lr_0.0003");
  EXPECT_EQ(name({"attention=full", "optimizer.lr=0.0003"}), "my-attention_full-lr_0.0003");
  EXPECT_EQ(name({"steps=5"}), "my-steps_5");
  EXPECT_NE(name({"lr=0.01", "min_lr=0.0001"}), name({"lr=0.01"}));

  std::set<std::string> names;
  const std::string stem = "path=" + std::string(200, 'x');
  for (const std::string& path :
       Words{"path=a/b", "path=c/b", "path=b c", "path=b;c", stem + "1", stem + "2"}) {
    const std::string folder_name = name({path});
    EXPECT_TRUE(names.insert(folder_name).second) << folder_name;
    EXPECT_LE(folder_name.size(), 109U);
    EXPECT_EQ(folder_name.find_first_of(" ;\"="), std::string::npos) << folder_name;
  }
}

TEST(ConfigExamples, EachLoads) {
  for (const auto& entry : fs::directory_iterator("configs")) {
    if (entry.path().extension() != ".yaml") continue;
    EXPECT_NO_THROW(read_config(entry, {})) << entry;  // which needs no model.from on the disk
  }
  EXPECT_EQ(load_config("configs/quickstart.yaml", {"model.attention=full"}).run.dir,
            load_config("configs/quickstart.yaml").run.dir + "-attention_full");
}

struct Row {
  std::string default_value;
  bool resumes;
};

// The rows of a page's tables of keys.
std::map<std::string, Row> documented_keys(const std::string& page) {
  const auto quoted = [](const std::string& cell) {
    const size_t start = cell.find('`') + 1;
    return start == 0 ? "" : cell.substr(start, cell.find('`', start) - start);
  };
  std::map<std::string, Row> rows;
  std::ifstream manual("docs/" + page + ".md");
  bool is_of_keys = false;
  for (std::string line; std::getline(manual, line);) {
    is_of_keys = line.starts_with("| key | default |") || (is_of_keys && line.starts_with('|'));
    Words cells;
    std::istringstream row(line);
    for (std::string cell; std::getline(row, cell, '|');) cells.push_back(cell);
    if (is_of_keys && line.starts_with("| `") && cells.size() == 5)
      rows[quoted(cells[1])] = {quoted(cells[2]), cells[4].starts_with(" resumes")};
  }
  return rows;
}

// A task's own page has the keys that only it takes, and those to which it gives another default.
TEST(ConfigManual, HasEveryKeyWithItsDefault) {
  std::set<std::string> documented, known = {"extends"};
  for (const TaskKind& task : Registry<TaskKind>::all()) {
    if (!Registry<TaskKind>::is_builtin(task)) continue;
    std::map<std::string, Row> rows = documented_keys(task.name);
    for (const char* shared : {"images", "configuration"}) rows.merge(documented_keys(shared));
    for (const auto& row : rows) documented.insert(row.first);

    Config defaults = config::resolve({{"task", config::Word::write(task.name)}});
    std::vector<config::Key> keys = config::keys_of(defaults);
    for (const config::Key& option : attention_keys(defaults.model.attention[0])) keys.push_back(option);
    for (const config::Key& key : keys) {
      if (key.name == "task" || key.name == "run.dir" || key.name == "data.path")
        continue;  // no fixed default
      EXPECT_EQ(rows[key.name].default_value, config::flow_yaml(key.write())) << task.name << ' ' << key.name;
      EXPECT_EQ(rows[key.name].resumes, key.has(config::kResumable)) << key.name;
    }
  }
  for (const config::KnownKey& key : config::known_keys()) {
    if (key.is_builtin) known.insert(key.name);
  }
  EXPECT_EQ(documented, known);
}

}  // namespace
}  // namespace heed::test
