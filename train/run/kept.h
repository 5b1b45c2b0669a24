// last.kept/ in a run's folder: earlier checkpoints to rewind to, and what rewinds have left behind.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <vector>

namespace heed {

inline constexpr const char* kBest = "best";
inline constexpr const char* kLast = "last";

// Which of the ascending `steps` to drop, so that the rest stay spread between 0 and `newest`.
size_t least_missed(const std::vector<int64_t>& steps, int64_t newest);

// It holds no state, and each change is a rename, so a kill at any moment leaves only whole entries.
class KeptCheckpoints {
 public:
  using Entries = std::multimap<int64_t, std::filesystem::path>;  // by step

  // How the names of the entries start. Each goes on with a step.
  static constexpr const char* kStep = "step-";        // an earlier last/
  static constexpr const char* kBestOf = "best-";      // an earlier best/, while a kept checkpoint means it
  static constexpr const char* kRewound = "rewound-";  // the run as a rewind found it, at that step

  explicit KeptCheckpoints(std::filesystem::path run) : run_(std::move(run)), folder_(run_ / "last.kept") {}

  Entries entries(const char* kind) const;
  std::filesystem::path free_name(const char* kind, int64_t step) const;

  // Moves last.old/ or best.old/, if it is there, in here.
  void take_older(const char* name) const;
  // Keeps that many earlier checkpoints. Without a number: two, while they fit in a quarter of the free disk.
  void thin(std::optional<int64_t> most) const;
  void drop_rewound_up_to(int64_t step) const;
  void remove(const std::filesystem::path& entry) const;
  void remove_drafts() const;

 private:
  void drop_unused_bests() const;
  bool fits() const;

  std::filesystem::path run_, folder_;
};

}  // namespace heed
