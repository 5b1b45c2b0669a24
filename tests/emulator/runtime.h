#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <string>

namespace heed::emulator {

// Does the work at once, or adds it to the graph that the stream is capturing.
cudaError_t enqueue(cudaStream_t stream, const std::string& name, const std::function<void()>& work);

}  // namespace heed::emulator
