#include "train/tasks/task.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>

#include "core/log.h"
#include "data/files/output_file.h"
#include "train/config/task_kind.h"

namespace heed {

// Declares a function of another file and calls it, so that a task takes one line.
#define HEED_TASK(function)     \
  [] {                          \
    extern TaskKind function(); \
    return function();          \
  }()

const std::vector<TaskKind>& task_kinds() {
  static const std::vector<TaskKind> kinds = {
      HEED_TASK(language_kind),
      HEED_TASK(forecast_kind),
      HEED_TASK(classify_kind),
      HEED_TASK(reconstruct_kind),
  };
  return kinds;
}

const TaskKind& kind_of_task(const std::string& name) {
  const auto kind = std::ranges::find(task_kinds(), name, &TaskKind::name);
  require(kind != task_kinds().end(), "task: there is no task called '", name, "'");
  return *kind;
}

namespace {

using nlohmann::ordered_json;
using Reads = TaskRequest::Reads;

std::unique_ptr<Task> open_task(const Config& config, const TaskRequest& request) {
  try {
    return kind_of_task(config.task).make(config, request);
  } catch (const ordered_json::exception& error) {
    refuse("the checkpoint's assets do not describe a ", config.task, " task: ", error.what());
  }
}

using FileKey = std::pair<std::string, std::string>;

FileKey key_in(const ordered_json& file) { return {file.at("key"), file.at("name")}; }

bool same_content(const ordered_json& a, const ordered_json& b) {
  return a.at("key") == b.at("key") && a.at("size") == b.at("size") && a.at("crc32") == b.at("crc32");
}

}  // namespace

void Task::predict_into(Engine& engine, const std::string& input, const std::string& output) const {
  const std::filesystem::path folder = std::filesystem::absolute(output).parent_path();
  require(!std::filesystem::is_directory(output), "--output '", output, "' must name a file");
  require(is_directory(folder), "--output: the folder ", folder.string(), " does not exist");
  std::ostringstream result;  // so that a refused input leaves the file as it was
  predict(engine, input, result);
  OutputFile(output).write(result.view());
}

void require_not_a_source(const char* key, const std::string& output, const std::string& input,
                          const Config& config) {
  std::error_code absent;
  const auto is_output = [&](const std::string& path) {
    return std::filesystem::equivalent(path, output, absent);
  };
  require(!is_output(input), key, " is the INPUT itself; choose another name");
  Config copy = config;
  for (const config::Key& each : config::keys_of(copy)) {
    if (each.effect != config::Effect::data) continue;
    for (const config::Value& path : each.write().as_list()) {
      require(!path.text.starts_with('/') || !is_output(path.text), key, " is the run's data, in ", each.name,
              "; choose another name");
    }
  }
}

std::unique_ptr<Task> task_for_training(Config& config) {
  std::unique_ptr<Task> task = open_task(config, {Reads::training_data});
  task->complete(config);
  return task;
}

std::unique_ptr<Task> task_for_split(const Config& config, const ordered_json& assets, Split split) {
  return open_task(config, {Reads::one_split, &assets, split});
}

std::unique_ptr<Task> task_for_other_data(const Config& config, const ordered_json& assets) {
  return open_task(config, {Reads::other_data, &assets});
}

std::unique_ptr<Task> task_for_prediction(const Config& config, const ordered_json& assets) {
  return open_task(config, {Reads::nothing, &assets});
}

ordered_json fingerprint_of(const std::vector<FileStamp>& files) {
  ordered_json result = ordered_json::array();
  for (const FileStamp& file : files) {
    result.push_back({{"key", key_of(file.split)},
                      {"name", printable(file.name)},  // JSON holds only valid UTF-8
                      {"size", file.size},
                      {"crc32", file.checksum}});
  }
  return result;
}

// Content alone decides. Names only serve to say where it differs.
std::optional<std::string> first_data_change(const ordered_json& before, const ordered_json& now) {
  const auto differing = std::mismatch(before.begin(), before.end(), now.begin(), now.end(), same_content);
  if (differing.first == before.end() && differing.second == now.end()) return std::nullopt;
  std::map<FileKey, const ordered_json*> unmatched;
  for (const ordered_json& file : before) unmatched[key_in(file)] = &file;
  for (const ordered_json& file : now) {
    const FileKey key = key_in(file);
    const auto old = unmatched.extract(key);
    if (!old) return key.second + " was added";
    if (!same_content(*old.mapped(), file)) return key.second + " has changed";
  }
  if (!unmatched.empty()) return unmatched.begin()->first.second + " was removed";
  return "the files come in another order";
}

}  // namespace heed
