// Seeded changes to the JSON that heed reads back must give a result or a refusal. HEED_MUTATIONS sets their
// number.
#include <random>

#include "train/commands/sandbox.h"

namespace heed::test {
namespace {

namespace fs = std::filesystem;

// Walks down to a random value, and drops it, repeats it, moves it a little or replaces it.
void mutate(json& value, std::mt19937& generator) {
  static const json odd =
      json::parse(R"([null, true, false, -1, 0, 1, 2, 3, 2.5, 65536, 16777216, 2147483647, 2147483648,
      9223372036854775807, 18446744073709551615, -9223372036854775808, 1e300, 1e-300, "", "x", "bytes", "ids", [], {}, [0, 0], [[]], ["a"], {"a": 1}])");
  const unsigned choice = generator() % 10;
  if (value.is_structured() && !value.empty() && choice > 0) {
    const auto child = std::next(value.begin(), static_cast<int64_t>(generator() % value.size()));
    if (choice == 1) return void(value.erase(child));
    if (choice == 2 && value.is_array()) return value.push_back(json(*child));
    if (choice == 3 && value.is_array()) return void(value.front() = json(*child));
    return mutate(*child, generator);
  }
  const bool is_nudged = value.is_number_unsigned() && choice < 3;
  value = is_nudged ? json(value.get<uint64_t>() + generator() % 5 - 2) : odd[generator() % odd.size()];
}

void expect_result_or_refusal(const Sandbox& box, const Words& command, const std::string& file,
                              const json& content) {
  const Outcome outcome = box.run(command, {.environment = {"HEED_CACHE=cache"}});
  // Extreme scales may still be valid ones, with which the model's numbers overflow.
  const auto says = [&](const char* words) { return outcome.err.find(words) != std::string::npos; };
  const bool overflows =
      outcome.status == 1 && (says("so there is no score") || says("not finite") || says("diverged"));
  EXPECT_TRUE(outcome.status == 0 || outcome.status == 2 || overflows)
      << message(command) << " ended with " << outcome.status << " on " << file << ' '
      << content.dump().substr(0, 1500) << '\n'
      << outcome.err;
}

TEST(Mutations, OfACheckpointsJson) {
  std::mt19937 generator(11);
  for (const auto& [task, data] : std::map<std::string, std::string>{{"language", "text.txt"},
                                                                     {"forecast", "table.csv"},
                                                                     {"classify", "bars.npy"},
                                                                     {"reconstruct", "bars.npy"}}) {
    for (int64_t i = 0; i < environment_number("HEED_MUTATIONS", 12); ++i) {
      const Sandbox box;
      fs::copy(fs::path("tests/format1") / task, box.path(), fs::copy_options::recursive);
      const std::string name = std::array{"assets.json", "assets.json", "assets.json",
                                          "state.json",  "data.json",   "checkpoint.json"}[i % 6];
      json content = box.read_json("run/last/" + name);
      mutate(content, generator);
      name == "checkpoint.json" ? void(box.write("run/last/" + name, content.dump()))
                                : box.forge("run/last", name, content.dump());
      const Words here = {"run.device=cpu", "data.path=" + data};
      std::vector<Words> commands = {Words{"eval", "run/last", "--split", "validation"} + here,
                                     Words{"run/config.yaml", "run.dir=run", "steps=41"} + here};
      if (name == "assets.json") {
        commands.back() = Words{"run/config.yaml", "run.dir=tuned", "from=run/last", "steps=1"} + here;
        commands.push_back({"predict", "run/last", data, "run.device=cpu"});
        if (task == "language") commands.push_back({"export", "run/last", "model"});
      }
      for (const Words& command : commands) expect_result_or_refusal(box, command, name, content);
    }
  }
}

TEST(Mutations, OfAHuggingFaceConfig) {
  const Words llama = {"layers=2", "positions=rotary", "norm=rms", "activation=swiglu", "linear_bias=false"};
  std::mt19937 generator(12);
  for (const Words& family :
       {Words(), llama + Words{"rotary_factor=4", "rotary_ramp_start=9", "rotary_ramp_end=40"},
        llama + Words{"attention=[flash, {kind: flash, window: 3}]"}}) {
    const Sandbox box;
    ASSERT_TRUE(ends_with(box.train(family + Words{"steps=1"}), 0));
    ASSERT_TRUE(ends_with(box.run({"export", "run", "model"}), 0));
    box.write("from.yaml",
              "run: {dir: tuned, device: cpu, memory: 1GB}\ndata: {path: corpus.txt}\nmodel: {from: model}\n"
              "train: {steps: 1, batch: 1}\npredict: {tokens: 2}");
    const json original = box.read_json("model/config.json");
    for (int64_t i = 0; i < environment_number("HEED_MUTATIONS", 12); ++i) {
      json content = original;
      mutate(content, generator);
      box.write("model/config.json", content.dump());
      expect_result_or_refusal(box, {"from.yaml", "--overwrite"}, "config.json", content);
    }
  }
}

TEST(Damage, InsideACheckpointsJsonIsRefusedWithTheFile) {
  for (const auto& [name, patch] : std::vector<std::pair<std::string, const char*>>{
           {"assets.json", R"([{"op": "copy", "from": "/inputs/0", "path": "/inputs/-"}])"},
           {"assets.json", R"([{"op": "remove", "path": "/horizon"}])"},
           {"assets.json", R"([{"op": "replace", "path": "/context", "value": 2.5}])"},
           {"state.json", R"([{"op": "replace", "path": "/step", "value": "40"}])"},
           {"data.json", R"([{"op": "remove", "path": "/0/size"}])"}}) {
    const Sandbox box;
    fs::copy("tests/format1/forecast", box.path(), fs::copy_options::recursive);
    box.forge("run/best", name, box.read_json("run/best/" + name).patch(json::parse(patch)).dump());
    EXPECT_TRUE(ends_with(box.run({"eval", "run", "--split", "validation", "device=cpu", "path=table.csv"}),
                          2, {"run/best/" + name}));
  }
}

}  // namespace
}  // namespace heed::test
