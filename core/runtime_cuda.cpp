#include <map>
#include <mutex>

#include "core/cuda_check.h"
#include "core/runtime.h"

void heed::allow_shared_memory(const void* kernel, int64_t bytes, const char* action) {
  static std::mutex mutex;
  static std::map<int, std::map<const void*, int64_t>> limits;
  const std::scoped_lock lock(mutex);
  int64_t& limit = limits[current_gpu()][kernel];
  if (bytes <= limit) return;
  const auto wanted = static_cast<int>(bytes);
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, wanted), action);
  limit = bytes;
}

int heed::gpu_count() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess) return count;
  cudaGetLastError();
  if (status == cudaErrorNoDevice || !shows_nvidia_device()) return 0;
  throw Error(message("a GPU is present but CUDA ", CUDART_VERSION / 1000,
                      " cannot use it: ", cudaGetErrorString(status)));
}

void heed::select_gpu(int index) { check_cuda(cudaSetDevice(index), "selecting a GPU"); }

int heed::current_gpu() {
  int index = 0;
  check_cuda(cudaGetDevice(&index), "finding the current GPU");
  return index;
}

namespace heed::runtime {

GpuInfo gpu_info() {
  static std::mutex mutex;
  static std::map<int, GpuInfo> known;
  const int index = current_gpu();
  const std::scoped_lock lock(mutex);
  if (!known.contains(index)) {
    cudaDeviceProp properties{};
    check_cuda(cudaGetDeviceProperties(&properties, index), "reading the GPU's properties");
    known[index] = {.name = properties.name,
                    .arch = properties.major * 10 + properties.minor,
                    .multiprocessors = properties.multiProcessorCount,
                    .shared_memory = static_cast<int64_t>(properties.sharedMemPerBlockOptin)};
  }
  return known[index];
}

int64_t available_memory() {
  size_t available = 0;
  size_t total = 0;
  check_cuda(cudaMemGetInfo(&available, &total), "reading the GPU's free memory");
  return static_cast<int64_t>(available);
}

std::shared_ptr<void> allocate(int64_t bytes) {
  void* block = nullptr;
  const cudaError_t status = cudaMalloc(&block, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    return nullptr;
  }
  check_cuda(status, "allocating GPU memory");
  return {block, cudaFree};
}

std::shared_ptr<void> allocate_pinned(int64_t bytes) {
  void* block = nullptr;
  check_cuda(cudaMallocHost(&block, bytes), "allocating pinned memory");
  return {block, cudaFreeHost};
}

void copy(void* to, const void* from, int64_t bytes, StreamHandle stream) {
  check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "a copy");
}

void zero(void* to, int64_t bytes, StreamHandle stream) {
  check_cuda(cudaMemsetAsync(to, 0, bytes, stream), "clearing memory");
}

std::shared_ptr<CUstream_st> make_stream() {
  cudaStream_t stream = nullptr;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return {stream, cudaStreamDestroy};
}

void synchronize(StreamHandle stream) { check_cuda(cudaStreamSynchronize(stream), "a kernel or copy"); }

std::shared_ptr<CUevent_st> make_event() {
  cudaEvent_t event = nullptr;
  check_cuda(cudaEventCreate(&event), "creating an event");
  return {event, cudaEventDestroy};
}

void record(CUevent_st* event, StreamHandle stream) {
  check_cuda(cudaEventRecord(event, stream), "recording an event");
}

void wait(CUevent_st* event, StreamHandle stream) {
  check_cuda(cudaStreamWaitEvent(stream, event), "waiting for an event");
}

void synchronize(CUevent_st* event) { check_cuda(cudaEventSynchronize(event), "a kernel or copy"); }

double milliseconds_between(CUevent_st* start, CUevent_st* end) {
  float milliseconds = 0;
  check_cuda(cudaEventElapsedTime(&milliseconds, start, end), "timing events");
  return milliseconds;
}

std::shared_ptr<CUgraphExec_st> capture(StreamHandle stream, const std::function<void()>& work) {
  // Relaxed mode lets a pool grow while the graph is being recorded.
  check_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "starting a graph capture");
  cudaGraph_t graph = nullptr;
  try {
    work();
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    cudaGetLastError();
    throw;
  }
  check_cuda(cudaStreamEndCapture(stream, &graph), "capturing a graph");
  cudaGraphExec_t executable = nullptr;
  const cudaError_t status = cudaGraphInstantiate(&executable, graph, 0);
  cudaGraphDestroy(graph);
  check_cuda(status, "instantiating a graph");
  return {executable, cudaGraphExecDestroy};
}

void replay(CUgraphExec_st* graph, StreamHandle stream) {
  check_cuda(cudaGraphLaunch(graph, stream), "launching a graph");
}

}  // namespace heed::runtime
