#include "train/run/kept.h"

#include <set>

#include "core/text.h"
#include "data/files/output_file.h"
#include "train/run/checkpoint.h"

namespace heed {
namespace {

namespace fs = std::filesystem;

// Of "step-120", and of "rewound-120-2".
std::optional<int64_t> step_in(std::string_view name, const char* kind) {
  if (!consume(name, kind)) return std::nullopt;
  const size_t dash = name.find('-');
  const bool is_repeated = kind == std::string_view(KeptCheckpoints::kRewound) &&
                           dash != std::string_view::npos && spelled_number<int>(name.substr(dash + 1));
  return spelled_number<int64_t>(is_repeated ? name.substr(0, dash) : name);
}

std::vector<fs::path> paths_in(const fs::path& folder) {
  std::error_code absent;
  return {fs::directory_iterator(folder, absent), {}};
}

}  // namespace

// The one that leaves the smallest gap. With two kept, the older then lies in the first half of the run.
size_t least_missed(const std::vector<int64_t>& steps, int64_t newest) {
  const auto gap = [&](size_t i) {
    return (i + 1 < steps.size() ? steps[i + 1] : newest) - (i > 0 ? steps[i - 1] : 0);
  };
  size_t least = 0;
  for (size_t i = 1; i < steps.size(); ++i) least = gap(i) <= gap(least) ? i : least;
  return least;
}

KeptCheckpoints::Entries KeptCheckpoints::entries(const char* kind) const {
  Entries found;
  for (const fs::path& path : paths_in(folder_)) {
    const std::optional<int64_t> step = step_in(path.filename().native(), kind);
    if (step) found.emplace(*step, path);
  }
  return found;
}

fs::path KeptCheckpoints::free_name(const char* kind, int64_t step) const {
  fs::path path = folder_ / message(kind, step);
  for (int number = 2; fs::exists(path); ++number) path = folder_ / message(kind, step, '-', number);
  return path;
}

void KeptCheckpoints::take_older(const char* name) const {
  const fs::path older = older_of(run_ / name);
  const std::optional<TrainingState> state = state_in(older);
  if (state && state->step > 0) {
    const fs::path entry = folder_ / message(name == std::string_view(kLast) ? kStep : kBestOf, state->step);
    remove(entry);
    make_folder(folder_);
    fs::rename(older, entry);
  }
  fs::remove_all(older);
}

void KeptCheckpoints::thin(std::optional<int64_t> most) const {
  constexpr int64_t kUsual = 2;
  const int64_t newest = state_in(run_ / kLast).value_or(TrainingState()).step;
  for (;;) {
    drop_unused_bests();
    const Entries kept = entries(kStep);
    if (kept.empty() || (std::ssize(kept) <= most.value_or(kUsual) && (most || fits()))) return;
    std::vector<int64_t> steps;
    for (const auto& entry : kept) steps.push_back(entry.first);
    remove(kept.find(steps[least_missed(steps, newest)])->second);
  }
}

void KeptCheckpoints::drop_unused_bests() const {
  const Entries bests = entries(kBestOf);
  if (bests.empty()) return;
  std::vector<fs::path> users = {run_ / kLast, older_of(run_ / kLast)};
  for (const auto& entry : entries(kStep)) users.push_back(entry.second);
  std::set<int64_t> used;
  for (const fs::path& user : users) {
    const std::optional<TrainingState> state = state_in(user);
    if (state && state->best_step != state->step) used.insert(state->best_step);  // Else it is its own best.
  }
  for (const auto& [step, path] : bests) {
    if (!used.contains(step)) remove(path);
  }
}

bool KeptCheckpoints::fits() const {
  uintmax_t bytes = 0;
  for (const char* kind : {kStep, kBestOf}) {
    for (const auto& entry : entries(kind)) {
      for (const fs::path& file : paths_in(entry.second))
        bytes += fs::is_regular_file(file) ? fs::file_size(file) : 0;
    }
  }
  std::error_code unknown;  // which gives the largest number
  return 3 * bytes <= fs::space(run_, unknown).available;
}

void KeptCheckpoints::drop_rewound_up_to(int64_t step) const {
  for (const auto& [reached, path] : entries(kRewound)) {
    if (reached <= step) remove(path);
  }
}

void KeptCheckpoints::remove(const fs::path& entry) const {
  if (!fs::exists(entry)) return;
  fs::rename(entry, draft_of(entry));
  remove_drafts();
}

void KeptCheckpoints::remove_drafts() const {
  for (const fs::path& path : paths_in(folder_)) {
    const auto is_of = [&](const char* kind) { return step_in(path.stem().native(), kind).has_value(); };
    if (path.extension() == ".new" && (is_of(kStep) || is_of(kBestOf) || is_of(kRewound)))
      fs::remove_all(path);
  }
  if (std::error_code absent; fs::is_directory(folder_, absent))
    fs::remove(folder_, absent);  // if it is empty
}

}  // namespace heed
