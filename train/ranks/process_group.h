#pragma once

#include <exception>
#include <memory>
#include <string>
#include <vector>

#include "core/tensor.h"

namespace heed {

class Channel;
class Collectives;

// The ranks that train one model, as one of them sees them. The default is a rank alone, for which each call
// returns at once. Otherwise every rank must make the calls that wait at the same point.
struct ProcessGroup {
  int rank = 0;
  int size = 1;
  std::shared_ptr<Channel> channel;
  std::shared_ptr<Collectives> collectives;

  bool is_leader() const { return rank == 0; }  // which alone reads and writes the run's folder
  void note_progress(bool is_milestone) const;  // see Channel

  // These wait for all ranks, and give all the same answer.
  void meet() const { from_leader(""); }
  std::string from_leader(std::string text) const;
  std::vector<double> sum(std::vector<double> values) const;
  int64_t highest(int64_t value) const;
  bool is_same_on_all(const std::string& text) const {
    return highest(from_leader(text) != text ? 1 : 0) == 0;
  }

  // A rank's work ends with one of these. Unless it is alone or has left, a failure ends every rank.
  void leave() const;
  void fail(const std::exception& error) const;
};

// All that training needs of the GPUs' network. Every rank makes the same calls in the same order. They
// work in place on contiguous tensors, on the current stream. `parts` has one of any size for each rank.
class Collectives {
 public:
  virtual ~Collectives() = default;
  virtual void all_reduce(const Tensor& x) = 0;                       // fp32: all get the sum
  virtual void all_max(const Tensor& x) = 0;                          // fp32: all get the largest
  virtual void reduce_scatter(const std::vector<Tensor>& parts) = 0;  // fp32: each gets its part's sum
  virtual void all_gather(const std::vector<Tensor>& parts) = 0;      // all get each rank's own part
  virtual void broadcast(const Tensor& x) = 0;                        // all get rank 0's
};

// nccl.cpp defines these, and the tests link a double in its place.
int visible_gpus();
void use_gpu(int index);
// Every rank calls it. Refuses a device that it cannot serve.
std::unique_ptr<Collectives> connect_collectives(Channel& channel, Device device);
std::string nccl_version();  // empty if NCCL cannot be opened

}  // namespace heed
