// All that training on several ranks needs of the GPUs' network. nccl.cpp defines the functions below, and
// the tests link a double in its place.
#pragma once

#include <memory>
#include <string>

#include "core/tensor.h"

namespace heed {

// Every rank makes the same calls in the same order. They work in place, on contiguous tensors, and are
// queued on the current stream. `parts` has a tensor for each rank, of any size.
class Collectives {
 public:
  virtual ~Collectives() = default;
  virtual void all_reduce(const Tensor& x) = 0;  // fp32: all get the sum
  virtual void all_max(const Tensor& x) = 0;     // fp32: all get the largest
  virtual void reduce_scatter(
      const std::vector<Tensor>& parts) = 0;                      // fp32: each gets the sum in its own part
  virtual void all_gather(const std::vector<Tensor>& parts) = 0;  // all get each rank's own part
  virtual void broadcast(const Tensor& x) = 0;                    // all get rank 0's
};

class Channel;

int visible_gpus();
void use_gpu(int index);
// Every rank calls it. Refuses a device that it cannot serve.
std::unique_ptr<Collectives> connect_collectives(Channel& channel, Device device);
std::string nccl_version();  // empty if NCCL cannot be opened

}  // namespace heed
