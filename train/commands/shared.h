// What the commands share.
#pragma once

#include <set>

#include "train/commands/commands.h"
#include "train/ranks/placement.h"
#include "train/run/folder.h"
#include "train/run/pretrained/pretrained.h"

namespace heed {

// join.cpp: how a process that is to train finds its GPU and the other ranks.

int gpus_asked_for(const std::string& count);  // by --gpus, whether they are here or not

// The GPU of each of this node's ranks, by --gpus or --devices. Empty if that is left to the launcher.
// Under a launcher of several ranks these options start no more, and must agree with it.
std::vector<int> chosen_gpus(const Arguments& arguments, const Placement& place);

// Waits for the other ranks, if there are any. From then on only rank 0 writes messages.
ProcessGroup join_group(const Placement& place);

// Takes this rank's GPU, refuses a rank that would train something else than rank 0, and connects the GPUs.
Hardware take_hardware(const ProcessGroup& group, const Config& config, const Arguments& arguments);
void require_same_data(const ProcessGroup& group, const Task& task);

// resume.cpp: taking up a run again, with or without --rewind.

// A default may differ from the one that a run began with: heed has changed, or the default follows a key
// that may change on resume. So this gives each kSticky key that the command leaves open the value that the
// run in run.dir has. All ranks call it, and the leader's folder decides.
void keep_sticky_keys(Config& config, const Arguments& arguments, const ProcessGroup& group = {});

// A run's default folder is named after its overrides, so those with which a rewind changes it must not name
// another.
void find_rewound_folder(Config& config, const Arguments& arguments);

// The same command, for the run in `folder` and with no flag that must not be repeated. It can be pasted.
std::string command_for(const Arguments& arguments, const RunFolder& folder,
                        const std::vector<std::string>& more = {});

// How to go back to before the loss began to climb.
std::string advice_on_divergence(const Arguments& arguments, const Config& config, const RunFolder& folder);

// fit.cpp: the memory plan of `train check`, and its advice for a model that does not fit.

// The number that fits and lies nearest to `too_much`, or `none`, which is the other end and is not tried.
int64_t nearest_fit(int64_t none, int64_t too_much, const std::function<bool(int64_t)>& fits);

// The plan of the rank that holds the most. A refusal names the smallest change with which a dry run fits.
MemoryPlan plan_or_advise(const Arguments& arguments, const Config& config, const Hardware& hardware,
                          const Task& task);

// inference.cpp: what `train report` asks of `train eval`.

// The values that the last override of data.context lists, as in context=128,512. Empty without one.
std::set<int64_t> listed_contexts(const std::vector<std::string>& overrides);

// The metrics that `eval` gives at one of those.
nlohmann::ordered_json score_at_context(Arguments arguments, int64_t context);

// export.cpp: what `train check` asks of `train export`.

// The model_type that `train export` would write, or why it would refuse.
std::string export_outlook(const Config& config, const std::optional<StoredModel>& from);

}  // namespace heed
