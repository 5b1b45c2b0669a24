#include "train/tasks/task.h"

#include <algorithm>
#include <map>
#include <sstream>

#include "core/log.h"
#include "data/files/json.h"
#include "train/tasks/outputs.h"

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
  ordered_json sizes;
  for (const Split split : kSplits)
    sizes[message(name_of(split), "_examples")] = dataset(split) != nullptr ? dataset(split)->size() : 0;
  return sizes;
}

ResultsCsv Task::results_csv(Split /*split*/) const {
  refuse("this run's task writes no result for each example; leave --output out, or see `train predict`");
}

void Task::predict(const LoadedModel& /*loaded*/, const std::string& /*input*/, std::ostream& /*out*/) const {
  refuse("this run's task makes no predictions; `train eval` scores it");
}

void Task::predict_into(const LoadedModel& loaded, const std::string& input,
                        const std::string& output) const {
  std::ostringstream result;  // so that a refused input leaves the file as it was
  require_output_file("--output", output, Output::text);
  predict(loaded, input, result);
  write_output(output, Output::text, result.view());
}

void reading_assets(const std::string& file, const std::function<void()>& read) try {
  read();
} catch (const ordered_json::exception& error) {
  refuse(file, ": the checkpoint's assets are damaged: ", error.what());
} catch (const WrongValue& error) {
  refuse(file, ": the checkpoint's assets are damaged: ", error.what());
}

std::unique_ptr<Task> open_task(const Config& config, const TaskRequest& request) {
  std::unique_ptr<Task> task;
  reading_assets(request.from != nullptr ? request.from->assets_file : request.assets_file,
                 [&] { task = Registry<TaskKind>::at(config.task).make(config, request); });
  const Split split = request.reads == Reads::training_data ? Split::train : request.split;
  require(request.reads == Reads::nothing || task->dataset(split) != nullptr, "task ", config.task,
          " has no ", split == Split::train ? "training" : name_of(split), " split here");
  return task;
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
