#include "kernels/gates.h"
#include "kernels/gpu/cuda.cuh"

namespace heed {
namespace {

__global__ void find_gates(const GateFormulas formulas, int64_t count) {
  if (thread_index() < count) formulas(thread_index());
}

}  // namespace

void Gates::cuda() const {
  start("gates", find_gates, grid_of(log_decay.count()), GateFormulas(*this), log_decay.count());
}

void GatesBackward::cuda() const {
  start("gates backward", find_gates, grid_of(d_log_decay.count()), GateFormulas(*this), d_log_decay.count());
}

}  // namespace heed
