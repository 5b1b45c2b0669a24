#include "train/ranks/process_group.h"

#include <algorithm>

#include "core/error.h"
#include "core/process.h"
#include "train/ranks/channel.h"

namespace heed {
namespace {

// Folds the ranks' values in the order of the ranks, so a result does not depend on who came first.
std::vector<double> reduce(Channel& channel, std::vector<double> values, double (*fold)(double, double)) {
  const size_t bytes = values.size() * sizeof(double);
  const auto pack = [&] { return std::string(reinterpret_cast<const char*>(values.data()), bytes); };
  const std::string result = channel.agree(pack(), [&](const std::vector<std::string>& by_rank) {
    std::vector<double> other(values.size());
    for (size_t rank = 1; rank < by_rank.size(); ++rank) {
      by_rank[rank].copy(reinterpret_cast<char*>(other.data()), bytes);
      std::ranges::transform(values, other, values.begin(), fold);
    }
    return pack();
  });
  result.copy(reinterpret_cast<char*>(values.data()), bytes);
  return values;
}

}  // namespace

void ProcessGroup::note_progress(bool is_milestone) const {
  if (channel) channel->note_progress(is_milestone);
}

std::string ProcessGroup::from_leader(std::string text) const {
  if (!channel) return text;
  return channel->agree(std::move(text));
}

std::vector<double> ProcessGroup::sum(std::vector<double> values) const {
  if (!channel) return values;
  return reduce(*channel, std::move(values), [](double a, double b) { return a + b; });
}

int ProcessGroup::highest(int value) const {
  if (!channel) return value;
  return static_cast<int>(
      reduce(*channel, {static_cast<double>(value)}, [](double a, double b) { return std::max(a, b); })[0]);
}

void ProcessGroup::leave() const {
  if (channel) channel->leave();
}

void ProcessGroup::fail(const std::exception& error) const {
  if (!channel) return;
  channel->fail(dynamic_cast<const InputError*>(&error) != nullptr ? kRefused : kFailed,
                dynamic_cast<const std::bad_alloc*>(&error) != nullptr ? "out of memory" : error.what());
}

}  // namespace heed
