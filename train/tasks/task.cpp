#include "train/tasks/task.h"

#include <algorithm>
#include <map>
#include <sstream>

#include "core/log.h"
#include "data/files/output_file.h"
#include "train/config/keys.h"

namespace heed {

namespace {

using nlohmann::ordered_json;
using Reads = TaskRequest::Reads;

using FileKey = std::pair<std::string, std::string>;

FileKey key_in(const ordered_json& file) { return {file.at("key"), file.at("name")}; }

bool same_content(const ordered_json& a, const ordered_json& b) {
  return a.at("key") == b.at("key") && a.at("size") == b.at("size") && a.at("crc32") == b.at("crc32");
}

}  // namespace

ordered_json Task::describe_data() const {
  const auto size = [this](Split split) { return dataset(split) != nullptr ? dataset(split)->size() : 0; };
  return {{"train_examples", size(Split::train)},
          {"validation_examples", size(Split::validation)},
          {"test_examples", size(Split::test)}};
}

void Task::predict(const LoadedModel& /*loaded*/, const std::string& /*input*/, std::ostream& /*out*/) const {
  refuse("this run's task makes no predictions; `train eval` scores it");
}

void Task::predict_into(const LoadedModel& loaded, const std::string& input,
                        const std::string& output) const {
  const std::filesystem::path folder = std::filesystem::absolute(output).parent_path();
  require(!std::filesystem::is_directory(output), "--output '", output, "' must name a file");
  require(is_directory(folder), "--output: the folder ", folder.string(), " does not exist");
  std::ostringstream result;  // so that a refused input leaves the file as it was
  predict(loaded, input, result);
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
    if (!each.has(config::kDataFiles)) continue;
    for (const config::Value& path : each.write().as_list()) {
      require(!path.text.starts_with('/') || !is_output(path.text), key, " is the run's data, in ", each.name,
              "; choose another name");
    }
  }
}

std::unique_ptr<Task> open_task(const Config& config, const TaskRequest& request) try {
  std::unique_ptr<Task> task = Registry<TaskKind>::at(config.task).make(config, request);
  const Split split = request.reads == Reads::training_data ? Split::train : request.split;
  require(request.reads == Reads::nothing || task->dataset(split) != nullptr, "task ", config.task,
          " has no ",
          split == Split::train  ? "training"
          : split == Split::test ? "test"
                                 : "validation",
          " split here");
  return task;
} catch (const ordered_json::exception& error) {
  refuse("the checkpoint's assets do not describe a ", config.task, " task: ", error.what());
}

ordered_json fingerprint_of(const Task& task) {
  ordered_json result = ordered_json::array();
  for (const FileStamp& file : task.files()) {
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
