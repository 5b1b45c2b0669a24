#pragma once

#include <algorithm>
#include <cstring>

#include "core/allocator.h"
#include "train/ranks/channel.h"
#include "train/ranks/process_group.h"

namespace heed::test {

// Collectives on CPU tensors, sent through the channel. The ranks may be threads or processes.
class CollectivesDouble : public Collectives {
 public:
  explicit CollectivesDouble(Channel& channel) : channel_(channel) {}

  void all_reduce(const Tensor& x) override { combine(x, std::plus()); }
  void all_max(const Tensor& x) override { combine(x, std::ranges::max); }

  // The other parts are left as they were, so that whoever takes them for sums is found out.
  void reduce_scatter(const std::vector<Tensor>& parts) override {
    Pool own;  // NCCL's buffers are no part of a run's peak either.
    const AllocatorScope scope(own);
    for (int rank = 0; rank < std::ssize(parts); ++rank) {
      const Tensor sum = parts[rank].copied_to(Device::cpu);
      CollectivesDouble::all_reduce(sum);
      if (rank == channel_.place().rank) parts[rank].copy_from(sum);
    }
  }

  void all_gather(const std::vector<Tensor>& parts) override {
    for (size_t rank = 0; rank < parts.size(); ++rank)
      exchange(parts[rank], [&](const std::vector<std::string>& by_rank) { return by_rank[rank]; });
  }

  void broadcast(const Tensor& x) override { exchange(x, nullptr); }

 private:
  void combine(const Tensor& x, const std::function<float(float, float)>& how) {
    exchange(x, [&](const std::vector<std::string>& by_rank) {
      std::vector<float> result, part(x.count());
      for (const std::string& bytes : by_rank) {
        if (std::ssize(bytes) != x.bytes()) throw Error("the ranks reduce tensors of different sizes");
        std::memcpy(part.data(), bytes.data(), bytes.size());
        if (!result.empty()) std::ranges::transform(result, part, part.begin(), how);
        result = part;
      }
      return std::string(reinterpret_cast<const char*>(result.data()), x.bytes());
    });
  }

  void exchange(const Tensor& x, const Channel::Combine& combine) {
    if (x.count() == 0) return;
    auto* bytes = static_cast<char*>(x.raw());
    channel_.agree(std::string(bytes, x.bytes()), combine).copy(bytes, x.bytes());
  }

  Channel& channel_;
};

}  // namespace heed::test
