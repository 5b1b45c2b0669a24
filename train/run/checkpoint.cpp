#include "train/run/checkpoint.h"

#include <algorithm>
#include <thread>

#include "data/files/find.h"
#include "data/files/json.h"
#include "data/files/output_file.h"
#include "data/files/safetensors.h"
#include "kernels/map.h"

namespace heed {

namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr int kFormat = 2;
constexpr const char* kManifest = "checkpoint.json";
constexpr const char* kState = "state.json";
constexpr const char* kAssets = "assets.json";
constexpr const char* kFingerprint = "data.json";
constexpr const char* kWeights = "model.safetensors";
constexpr const char* kFrozen = "frozen.safetensors";
constexpr const char* kOptimizer = "optimizer.safetensors";

// Calls visit(name, member) for each member. The names are part of the format.
template <class State, class Visit>
void visit_members(State& state, const Visit& visit) {
  visit("step", state.step);
  visit("steps", state.steps);
  visit("validated_step", state.validated_step);
  visit("best_step", state.best_step);
  visit("best_metrics", state.best_metrics);
  visit("stale_validations", state.stale_validations);
  visit("step_ms", state.step_ms);
  visit("data_wait", state.data_wait);
  visit("peak_memory_bytes", state.peak_memory_bytes);
  visit("seen", state.seen);
  visit("seconds", state.seconds);
}

[[noreturn]] void damaged(const fs::path& file, const std::string& fault) {
  throw DamagedCheckpoint(message("the checkpoint is damaged: ", file.string(), " ", fault));
}

MappedFile map_file(const fs::path& file) {
  try {
    return MappedFile::open(file);
  } catch (const InputError&) {
    if (fs::exists(file)) throw;
    damaged(file, "is missing");
  }
}

// Opening a checkpoint's files fails in the moment in which a training process replaces it.
template <class Open>
auto with_retries(const Open& open) {
  constexpr int kRetries = 5;
  for (int retry = 1; retry <= kRetries; ++retry) {
    try {
      return open();
    } catch (const InputError&) {
      std::this_thread::sleep_for(std::chrono::milliseconds(retry * retry));
    }
  }
  return open();
}

Json json_in(const MappedFile& file) {
  Json json = stored_json(file.bytes());
  if (json.is_discarded()) damaged(file.path(), "is not valid");
  return json;
}

Json read_manifest(const fs::path& file) {
  Json manifest = json_in(map_file(file));
  if (!manifest.is_object() || !manifest["format"].is_number_unsigned()) damaged(file, "is not valid");
  const auto format = manifest["format"].get<uint64_t>();
  require(format <= kFormat, file.string(), " has format ", format, ", and this heed reads up to format ",
          kFormat, ". Use a newer heed");
  return manifest;
}

// Returns the file's entry in the manifest, or null if there is no such file or the disk has no links.
Json link_frozen(const fs::path& from, const fs::path& to) try {
  if (from.empty() || !fs::exists(from / kFrozen)) return nullptr;
  Json entry = read_manifest(from / kManifest).at("files").at(kFrozen);
  if (entry.at("bytes") != fs::file_size(from / kFrozen)) return nullptr;
  fs::create_hard_link(from / kFrozen, to / kFrozen);
  return entry;
} catch (const std::exception&) {
  return nullptr;
}

void write_files(const fs::path& folder, const Snapshot& snapshot, Purpose purpose, const fs::path& earlier) {
  Json files;
  const auto add = [&]<class Content>(const char* name, const Content& content) {
    OutputFile file(folder / name);
    if constexpr (std::is_same_v<Content, StreamedTensors>) {
      write_safetensors(file, content);
    } else {
      file.write(content);
    }
    file.sync();
    files[name] = {{"bytes", file.bytes_written()}, {"crc32", file.checksum_written()}};
  };
  add(kConfigFile, config_yaml(snapshot.config));
  add(kState, snapshot.state.text());
  add(kAssets, json_text(snapshot.task.assets(), kOneLine));
  add(kFingerprint, json_text(fingerprint_of(snapshot.task), kOneLine));
  StreamedTensors weights =
      purpose == Purpose::training ? snapshot.engine.weights() : snapshot.engine.weights_for_inference();
  if (const StreamedTensors frozen = snapshot.engine.frozen_weights(); !frozen.empty()) {
    std::erase_if(weights, [&](const auto& entry) { return frozen.contains(entry.first); });
    files[kFrozen] = link_frozen(earlier, folder);
    if (files[kFrozen].is_null()) add(kFrozen, frozen);
  }
  add(kWeights, weights);
  if (purpose == Purpose::training) add(kOptimizer, snapshot.engine.optimizer_state());
  replace_file(folder / kManifest, json_text(Json{{"format", kFormat}, {"files", files}}));
}

// Only frozen weights may change their dtype, which is that of the run that wrote them.
void load_tensors(const NamedTensors& stored, const std::string& path, const StreamedTensors& targets,
                  const Checkpoint& checkpoint, const StreamedTensors& frozen = {}) {
  for (const auto& [name, source] : stored)
    require(targets.contains(name), path, " holds ", name, ", which this model has no place for");
  for (const auto& [name, target] : targets) {
    require(stored.contains(name), path, " lacks ", name, ", which this model needs");
    const Tensor& source = stored.at(name);
    const bool converts = source.dtype() != target.dtype && frozen.contains(name) && is_float(source.dtype());
    require(source.shape() == target.shape && (source.dtype() == target.dtype || converts), path, " holds ",
            name, " as ", source.dtype(), source.shape(), ", but this model needs ", target.dtype,
            target.shape);
    target.write(converts ? cast(source.copied_to(Device::cpu), target.dtype) : source);
    checkpoint.release_pages();
  }
}

uint32_t checksum_in_pieces(const MappedFile& file) {
  // A release may walk the page tables of the whole file, so their number must not grow with it.
  const int64_t piece = std::max<int64_t>(1 << 22, file.size() / 256);
  uint32_t sum = 0;
  for (int64_t offset = 0; offset < file.size(); offset += piece) {
    sum = checksum(file.bytes().substr(offset, piece), sum);
    file.release_pages();
  }
  return sum;
}

}  // namespace

std::string TrainingState::text() const {
  Json state;
  visit_members(*this, [&](const char* name, const auto& member) { state[name] = member; });
  return json_text(state);
}

TrainingState TrainingState::from_text(std::string_view text) try {
  Json stored = stored_json(text);
  stored.emplace("data_wait", 0);  // The first checkpoints had none.
  stored.emplace("seen", 0);       // Format 1 lacks these two. The loop estimates the first.
  stored.emplace("seconds", stored.at("step").get<double>() * stored.at("step_ms").get<double>() / 1000);
  TrainingState state;
  visit_members(state, [&]<class Member>(const char* name, Member& member) {
    if constexpr (std::is_same_v<Member, int64_t>) stored_count(stored.at(name), name, 0, INT64_MAX / 2);
    member = stored.at(name).get<Member>();
  });
  const Json& best = state.best_metrics;
  require_stored(state.step <= state.steps &&
                     std::max({state.validated_step, state.best_step, state.stale_validations}) <= state.step,
                 "its steps do not agree");
  require_stored(best.is_null() ? state.validated_step == 0 : best.at("loss").is_number(),
                 "best_metrics has no loss");
  return state;
} catch (const Json::exception& error) {
  throw WrongValue(error.what());
}

void save_checkpoint(const fs::path& folder, const Snapshot& snapshot, Purpose purpose,
                     const fs::path& earlier) {
  const fs::path draft = draft_of(folder);
  fs::remove_all(draft);
  fs::remove_all(older_of(folder));  // first, so that the disk never holds three
  try {
    make_folder(draft);
    write_files(draft, snapshot, purpose, earlier);
  } catch (...) {
    std::error_code ignored;
    fs::remove_all(draft, ignored);
    throw;
  }
  if (fs::exists(folder)) fs::rename(folder, older_of(folder));
  fs::rename(draft, folder);
  sync_folder(folder.parent_path());
}

fs::path older_of(const fs::path& folder) { return folder.string() + ".old"; }

bool has_manifest(const fs::path& folder) { return fs::exists(folder / kManifest); }

std::optional<TrainingState> state_in(const fs::path& folder) try {
  return TrainingState::from_text(MappedFile::open(folder / kState).bytes());
} catch (const InputError&) {
  return std::nullopt;
}

std::optional<Config> config_in(const fs::path& folder) try {
  const Json::json_pointer sum(message("/files/", kConfigFile, "/crc32"));
  const Json manifest = read_manifest(folder / kManifest);
  if (!manifest.contains(sum) || manifest[sum] != checksum(map_file(folder / kConfigFile).bytes()))
    return std::nullopt;
  return read_stored_config(folder / kConfigFile).config;
} catch (const InputError&) {
  return std::nullopt;
}

Checkpoint::Checkpoint(fs::path folder, Purpose purpose) : folder_(std::move(folder)), purpose_(purpose) {
  Json listed = with_retries([this] { return map_files(); });
  for (const auto& [name, file] : files_) {
    if (listed[name]["crc32"] != checksum_in_pieces(file))
      damaged(folder_ / name, "does not match its checksum");
  }
}

// Returns the manifest's list of files.
Json Checkpoint::map_files() {
  Json manifest = read_manifest(folder_ / kManifest);
  Json& listed = manifest["files"];
  files_.clear();
  for (const char* name : {kConfigFile, kState, kAssets, kFingerprint, kWeights, kFrozen, kOptimizer}) {
    if (name == std::string_view(kFrozen) && !listed.contains(kFrozen)) continue;
    if (name == std::string_view(kOptimizer) && purpose_ != Purpose::training) continue;
    if (!listed.is_object() || !listed[name].is_object() || !listed[name]["bytes"].is_number()) {
      damaged(folder_ / kManifest, message("does not list ", name));
    }
    const size_t bytes = files_.emplace(name, map_file(folder_ / name)).first->second.bytes().size();
    if (listed[name]["bytes"] != bytes) {
      damaged(folder_ / name, message("has ", bytes, " bytes instead of ", listed[name]["bytes"]));
    }
  }
  if (read_manifest(folder_ / kManifest) != manifest) damaged(folder_, "keeps changing");
  return std::move(listed);
}

LoadedConfig Checkpoint::config(const std::vector<std::string>& overrides) const {
  return with_retries([&] { return read_stored_config(folder_ / kConfigFile, overrides); });
}

TrainingState Checkpoint::state() const try {
  return TrainingState::from_text(files_.at(kState).bytes());
} catch (const WrongValue& fault) {
  damaged(folder_ / kState, message("is not valid: ", fault.what()));
}

Json Checkpoint::assets() const {
  Json assets = json_in(files_.at(kAssets));
  if (!assets.is_object()) damaged(assets_file(), "is not valid");
  return assets;
}

std::string Checkpoint::assets_file() const { return folder_ / kAssets; }

std::optional<std::string> Checkpoint::first_change_in(const Task& task) const try {
  const Json stored = json_in(files_.at(kFingerprint));
  const auto is_stamp = [](const Json& file) {
    return file.at("key").is_string() && file.at("name").is_string() &&
           file.at("size").is_number_unsigned() && file.at("crc32").is_number_unsigned();
  };
  if (!stored.is_array() || !std::all_of(stored.begin(), stored.end(), is_stamp))
    damaged(folder_ / kFingerprint, "is not valid");
  return first_data_change(stored, fingerprint_of(task));
} catch (const Json::exception& error) {
  damaged(folder_ / kFingerprint, message("is not valid: ", error.what()));
}

void Checkpoint::load_into(Engine& engine) const {
  load_tensors(weights(), folder_ / kWeights, engine.weights(), *this, engine.frozen_weights());
  if (purpose_ == Purpose::training) {
    const std::string path = folder_ / kOptimizer;
    load_tensors(read_safetensors(files_.at(kOptimizer).bytes(), path), path, engine.optimizer_state(),
                 *this);
  }
  engine.weights_changed();
}

void Checkpoint::release_pages() const {
  for (const auto& [name, file] : files_) file.release_pages();
}

NamedTensors Checkpoint::weights() const {
  NamedTensors all = read_safetensors(files_.at(kWeights).bytes(), folder_ / kWeights);
  if (files_.contains(kFrozen)) all.merge(read_safetensors(files_.at(kFrozen).bytes(), folder_ / kFrozen));
  return all;
}

}  // namespace heed
