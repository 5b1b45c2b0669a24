#include <nlohmann/json.hpp>

#include "support/corpus.h"
#include "support/devices.h"
#include "train/tasks/language/language.h"
#include "train/tasks/task.h"

namespace heed::test {
namespace {

using Reads = TaskRequest::Reads;
using Assets = nlohmann::ordered_json;

auto task_for_training(const Config& config) { return open_task(config, {Reads::training_data}); }
auto task_for_split(const Config& config, const Assets& assets, Split split) {
  return open_task(config, {Reads::one_split, &assets, split});
}
auto task_for_other_data(const Config& config, const Assets& assets) {
  return open_task(config, {Reads::other_data, &assets});
}
auto task_for_prediction(const Config& config, const Assets& assets) {
  return open_task(config, {Reads::nothing, &assets});
}

class Language : public WithDataFiles {
 protected:
  static Config config_for(const std::string& path, int64_t context, double validation = 0) {
    Config config = {.data = {.paths = {path}, .validation = {validation}}};
    config.own.get<TextOptions>() = {.context = context, .tokenizer = "chars"};
    return config;
  }
};

TEST_F(Language, NeedsOneWindowOfTrainingText) {
  const auto train_on = [&](int tokens, double validation) {
    Config config = config_for(write("a.txt", std::string(tokens, 'x')), 256, validation);
    return task_for_training(config);
  };
  for (const int tokens : {0, 100, 256}) {
    EXPECT_TRUE(is_refused([&] { train_on(tokens, 0); }, {"a.txt", message(tokens, " training"), "257"}));
  }
  const auto task = train_on(257, 0);
  EXPECT_EQ(task->dataset(Split::train)->size(), 1);
  EXPECT_EQ(task->dataset(Split::validation), nullptr);
  EXPECT_EQ(train_on(300, 0.1)->dataset(Split::validation)->size(), 1);
  EXPECT_TRUE(is_refused([&] { train_on(300, 0.001); }, {"data.validation", "at least 2"}));
}

TEST_F(Language, NamesTheFileThatChanged) {
  const auto fingerprint = [&](const char* folder) {
    Config config = config_for(at(folder), 2);
    return fingerprint_of(*task_for_training(config));
  };
  write("d/a", "first");
  write("d/sub/b", "second");
  const auto before = fingerprint("d");
  std::filesystem::rename(at("d"), at("moved"));
  EXPECT_EQ(first_data_change(before, fingerprint("moved")), std::nullopt);
  write("moved/c\xff", "third");
  EXPECT_EQ(first_data_change(before, fingerprint("moved")), "c\\xff was added");
  EXPECT_EQ(first_data_change(fingerprint("moved"), before), "c\\xff was removed");
  write("moved/a", "First");
  EXPECT_EQ(first_data_change(before, fingerprint("moved")), "a has changed");
}

TEST_F(Language, AssetsStandInForTheData) {
  Config config = config_for(write("a.txt", "abé\nabé\nab"), 4, 0.2);
  const auto trained = task_for_training(config);
  const auto assets = nlohmann::ordered_json::parse(trained->assets().dump());
  EXPECT_EQ(trained->describe_data()["tokens"], 10);
  EXPECT_EQ(fingerprint_of(*task_for_split(config, assets, Split::validation)), fingerprint_of(*trained));
  EXPECT_TRUE(is_refused([&] { task_for_split(config, assets, Split::test); }, {"data.test"}));

  std::filesystem::remove(at("a.txt"));
  EXPECT_EQ(task_for_prediction(config, assets)->assets(), assets);
  EXPECT_TRUE(is_refused([&] { task_for_prediction(config, nlohmann::ordered_json::object()); }, {"assets"}));

  config.data.paths = {write("b.txt", "ééb")};
  const Example example = {Tensor::empty({4}, DType::i32, Device::cpu),
                           Tensor::empty({4}, DType::i32, Device::cpu)};
  task_for_other_data(config, assets)->dataset(Split::test)->read(0, example);
  EXPECT_EQ(example[1].to_vector<int32_t>(), (std::vector<int32_t>{3, 2, -1, -1}));

  config.data.paths = {write("b.bin", shard_of({1, 2}))};
  EXPECT_TRUE(is_refused([&] { task_for_other_data(config, assets); }, {"b.bin", "text"}));
}

TEST_F(Language, ASeparatorClosesItsDocument) {
  const auto documents = [&](const std::string& path, const char* tokenizer, const TokenName& separator) {
    Config config = config_for(path, 5);
    config.own.get<TextOptions>().tokenizer = tokenizer;
    config.own.get<TextOptions>().separator = separator;
    const auto task = task_for_training(config);
    const Example example = example_in(empty_batch(task->model_spec().fields, 1, Device::cpu), 0);
    task->dataset(Split::train)->read(0, example);
    return example.at(2).to_vector<int32_t>();
  };
  const std::string text = write("a.txt", "a\n\nb\nc"), shard = write("a.bin", shard_of({1, 0, 0, 2, 0, 3}));
  const std::vector<int32_t> expected = {0, 0, 1, 2, 2};
  EXPECT_EQ(documents(text, "bytes", "\n"), expected);
  EXPECT_EQ(documents(text, "bytes", 10), expected);
  EXPECT_EQ(documents(write("b.txt", "a§§b§c"), "chars", "§"), expected);
  EXPECT_EQ(documents(shard, "bytes", 0), expected);
  EXPECT_TRUE(is_refused([&] { documents(text, "bytes", "\n\n"); }, {"data.separator", "one byte"}));
  EXPECT_TRUE(is_refused([&] { documents(text, "bytes", 256); }, {"data.separator", "255"}));
  EXPECT_TRUE(is_refused([&] { documents(text, "chars", "z"); }, {"'z'", "training text"}));
  EXPECT_TRUE(is_refused([&] { documents(shard, "bytes", "<|endoftext|>"); }, {"an id", "50256"}));
}

TEST_F(Language, OnlyLearnedPositionsLimitTheContext) {
  Config config = config_for(write("a.txt", "some text"), 4);
  const auto assets = task_for_training(config)->assets();
  config.own.get<TextOptions>().context = 2;
  EXPECT_EQ(task_for_other_data(config, assets)->dataset(Split::test)->size(), 4);
  config.own.get<TextOptions>().context = 8;
  EXPECT_TRUE(is_refused([&] { task_for_other_data(config, assets); }, {"data.context is 8", "only 4"}));
  config.model.positions = PositionKind::rotary;
  EXPECT_EQ(task_for_other_data(config, assets)->dataset(Split::test)->size(), 1);
}

}  // namespace
}  // namespace heed::test
