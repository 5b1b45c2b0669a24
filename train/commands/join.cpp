// How a process that is to train finds its GPU and the other ranks.
#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>
#include <sstream>

#include "core/log.h"
#include "data/files/json.h"
#include "train/commands/shared.h"
#include "train/config/keys.h"
#include "train/config/load.h"
#include "train/ranks/channel.h"
#include "train/ranks/process_group.h"

namespace heed {
namespace {

using Json = nlohmann::ordered_json;

void require_gpus(int count, const std::string& who_needs_them) {
  const int visible = visible_gpus();
  if (count <= visible) return;
  refuse(who_needs_them, ", but this machine has ", visible, visible == 1 ? " GPU" : " GPUs",
         kHasCuda ? "" : " for this build of heed, which has no CUDA",
         process_environment("CUDA_VISIBLE_DEVICES").empty() ? "" : " within CUDA_VISIBLE_DEVICES");
}

std::vector<int> listed_gpus(const std::string& list) {
  std::vector<int> gpus;
  std::istringstream items(list + ',');
  for (std::string item; std::getline(items, item, ',');) {
    std::erase(item, ' ');
    const std::optional<int> gpu = whole_number(item, 0, kMostRanks);
    require(gpu && gpus.size() < kMostRanks,
            "--devices takes GPUs' numbers with commas between them, such as 0,2, not '", list, "'");
    gpus.push_back(*gpu);
  }
  return gpus;
}

// The files that "Environment Variables" in NCCL's manual names.
std::string text_of_nccl_files() {
  const passwd* user = getpwuid(getuid());
  std::ostringstream text;
  for (const std::string& file :
       {process_environment("NCCL_CONF_FILE"), message(user != nullptr ? user->pw_dir : "", "/.nccl.conf"),
        process_environment("HOME") + "/.nccl.conf", std::string("/etc/nccl.conf")}) {
    std::ifstream in(file);
    for (std::string line; std::getline(in, line);) text << line << '\n';
  }
  return text.str();
}

void prepare_nccl(const Placement& place, bool shares_gpu, bool deterministic) {
  for (const auto& [name, value] : nccl_defaults(place, deterministic, text_of_nccl_files()))
    setenv(name.c_str(), value.c_str(), 0);
  // NCCL refuses two ranks on one GPU, unless it takes them to be on different machines.
  if (shares_gpu) setenv("NCCL_HOSTID", message("heed-rank-", place.rank).c_str(), 1);
}

bool is_path(const Json& value) {
  return value.is_string() ? value.get<std::string>().starts_with('/')
                           : value.is_array() && !value.empty() && is_path(value[0]);
}

// By name, all that must be the same on every rank. Files may lie elsewhere on each node.
Json shared_settings(const Config& config, const Hardware& hardware, const Arguments& arguments) {
  Json settings;
  const Json sections = config_json(config);
  for (const auto& [section, keys] : sections.items()) {
    for (const auto& [key, value] : keys.items())
      settings[key.empty() ? section : section + '.' + key] = is_path(value) ? Json("a path") : value;
  }
  for (const config::KnownKey& key : config::known_keys()) {
    if ((key.traits & config::kPerRank) != 0) settings.erase(key.name);
  }
  // Asking for fp8 adds to the state that ranks share, even where they cannot compute in it.
  const bool lacks_fp8 = config.run.precision == Precision::fp8 && !hardware.fp8;
  settings["run.precision"] = hardware.precision + (lacks_fp8 ? " in place of fp8" : "");
  settings["--stop-after"] =
      arguments.stop_after == Arguments().stop_after ? Json() : Json(arguments.stop_after);
  settings["HEED_BUCKET_BYTES"] = process_environment("HEED_BUCKET_BYTES");
  return settings;
}

void require_same_settings(const ProcessGroup& group, const Json& settings) {
  const std::string text = json_text(settings, kOneLine);
  Json leaders = Json::parse(group.from_leader(text));
  const Json own = Json::parse(text);
  for (const auto& [key, value] : own.items()) {
    require(leaders[key] == value, key, " is ", value.dump(), ", but on rank 0 it is ", leaders[key].dump(),
            ". Start all ranks with the same config");
  }
  group.meet();
}

}  // namespace

int gpus_asked_for(const std::string& count) {
  const std::optional<int> gpus =
      count == "all" ? std::max(visible_gpus(), 1) : whole_number(count, 1, kMostRanks);
  require(gpus.has_value(), "--gpus takes a number from 1 to ", kMostRanks, " or all, not '", count, "'");
  return *gpus;
}

std::vector<int> chosen_gpus(const Arguments& arguments, const Placement& place) {
  require(!arguments.gpus || !arguments.devices, "--gpus and --devices both choose GPUs; give one of them");
  if (arguments.devices) {
    std::vector<int> gpus = listed_gpus(*arguments.devices);
    require(place.local_rank < std::ssize(gpus) && (place.size == 1 || std::ssize(gpus) == place.local_size),
            "--devices names ", gpus.size(), ", but the launcher has started ", place.local_size,
            " ranks on this node");
    const int highest = std::ranges::max(gpus);
    require_gpus(highest + 1, message("--devices names GPU ", highest, " (the first is 0)"));
    return gpus;
  }
  if (!arguments.gpus) return {};
  const int count = gpus_asked_for(*arguments.gpus);
  if (place.size > 1) {
    require(arguments.gpus == "all" || count == place.size || count == place.local_size, "--gpus is ", count,
            ", but the launcher has started ", place.size,
            " ranks. Have it start one for each GPU, and leave --gpus out");
    return {};
  }
  require_gpus(count, "--gpus is " + *arguments.gpus);
  std::vector<int> gpus(count);
  std::iota(gpus.begin(), gpus.end(), 0);
  return gpus;
}

ProcessGroup join_group(const Placement& place) {
  if (place.size == 1) return {};
  ProcessGroup group = {place.rank, place.size, std::make_shared<Channel>(place)};
  mute_messages(!group.is_leader());
  return group;
}

Hardware take_hardware(const ProcessGroup& group, const Config& config, const Arguments& arguments) {
  const Placement place = group.channel ? group.channel->place() : Placement();
  const std::vector<int> gpus = chosen_gpus(arguments, place);
  if (!gpus.empty()) {
    use_gpu(gpus[place.local_rank]);
  } else if (group.size > 1) {
    // A scheduler that binds a GPU to each task shows it as the only one.
    const int gpu = visible_gpus() == 1 ? 0 : place.local_rank;
    require_gpus(gpu + 1, message("each rank needs a GPU, and this one would take GPU ", gpu));
    use_gpu(gpu);
  }
  Hardware hardware = choose_hardware(config.run, group);
  if (group.size == 1) return hardware;

  require_same_settings(group, shared_settings(config, hardware, arguments));
  prepare_nccl(place, std::set(gpus.begin(), gpus.end()).size() < gpus.size(), config.run.deterministic);
  hardware.group.collectives = connect_collectives(*group.channel, hardware.device);
  return hardware;
}

void require_same_data(const ProcessGroup& group, const Task& task) {
  if (group.size == 1) return;
  // A list of a million images is sent only if it differs.
  const Json fingerprint = fingerprint_of(task);
  const std::string text = json_text(fingerprint, kOneLine);
  if (group.is_same_on_all(std::to_string(std::hash<std::string>()(text)))) return;
  const auto change = first_data_change(Json::parse(group.from_leader(text)), fingerprint);
  require(!change, "its data is not rank 0's: ", change.value_or(""));
  group.meet();
}

}  // namespace heed
