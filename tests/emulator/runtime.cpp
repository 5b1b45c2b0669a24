// The functions of the CUDA runtime that heed calls, for one GPU whose streams never overlap.
#include "tests/emulator/runtime.h"

#include <cuda.h>

#include <chrono>
#include <fstream>
#include <mutex>
#include <set>

#include "tests/emulator/machine.h"

using namespace heed::emulator;

struct CUgraph_st {
  std::string names;
  std::vector<std::function<void()>> works;
};

struct CUgraphExec_st : CUgraph_st {};

struct CUevent_st {
  std::chrono::steady_clock::time_point time;
  bool is_captured;
};

struct CUkern_st {
  Module* module;
  std::string name;
  size_t shared_limit = 0;  // of dynamic memory, if it was raised
};

namespace {

constexpr size_t kMemoryBytes = 8UL << 30, kPlainSharedBytes = 48 << 10;

struct Gpu {
  std::recursive_mutex mutex;
  std::map<const void*, CUkern_st> kernels;
  std::set<cudaStream_t> capturing;
  CUgraph_st graph;

  int arch() const { return kernels.empty() ? 90 : kernels.begin()->second.module->arch(); }
  size_t shared_bytes() const {
    return (arch() == 90 ? 227 : arch() == 80 ? 163 : arch() == 75 ? 64 : 99) << 10;
  }
};

// Kernels register before statics are made, and memory is freed after they are gone.
Gpu& gpu() {
  static auto* const only = new Gpu;
  return *only;
}

// With few of them, a persistent block takes many tasks even in a small test.
int multiprocessors() {
  const char* const count = std::getenv("HEED_EMULATED_SMS");
  return count == nullptr ? 6 : std::stoi(count);
}

thread_local cudaLaunchConfig_t pushed;
thread_local cudaError_t last_error = cudaSuccess;
thread_local std::string fault;

cudaError_t attempt(const std::function<void()>& work) {
  try {
    const std::scoped_lock lock(gpu().mutex);
    work();
    return cudaSuccess;
  } catch (const heed::Error& error) {
    fault = error.what();
    return last_error = cudaErrorLaunchFailure;
  }
}

void launch_kernel(const CUkern_st& entry, const cudaLaunchConfig_t& config, void** values) {
  const Kernel& kernel = entry.module->kernel(entry.name);
  const auto [x, y, z] = config.gridDim;
  const auto [across, down, deep] = config.blockDim;
  const size_t shared = kernel.static_shared_bytes + config.dynamicSmemBytes;
  const Launch launch = {{x, y, z},
                         {across, down, deep},
                         config.dynamicSmemBytes,
                         config.numAttrs > 0 ? config.attrs[0].val.clusterDim.x : 1,
                         multiprocessors()};
  check(x > 0 && y - 1 < 65535 && z - 1 < 65535 && x % launch.cluster_size == 0 && deep <= 64 &&
            std::cmp_less(across * down * deep - 1, kernel.most_threads),
        "the grid of ", entry.name, " is not valid");
  check(shared <= gpu().shared_bytes() &&
            (entry.shared_limit > 0 ? config.dynamicSmemBytes <= entry.shared_limit
                                    : shared <= kPlainSharedBytes),
        entry.name, " may not have ", shared, " bytes of shared memory");
  std::vector<char> arguments;
  for (const auto& [offset, bytes] : kernel.parameters) {
    arguments.resize(offset + bytes);
    std::memcpy(&arguments[offset], *values++, bytes);
  }
  enqueue(config.stream, entry.name, [&kernel, launch, arguments] {
    std::ranges::copy(arguments, kernel.arguments);
    run(kernel, launch);
  });
}

// Its limits are those of the driver API's manual.
CUresult encode_tensor_map(CUtensorMap* out, CUtensorMapDataType type, cuuint32_t rank, void* base,
                           const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                           const cuuint32_t* /*steps*/, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                           CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  TensorMap map = {static_cast<char*>(base), {}, {}, {1, 1, 1, 1}, static_cast<int>(rank), 16 << swizzle};
  bool is_valid = type == CU_TENSOR_MAP_DATA_TYPE_UINT16 && rank <= 4 &&
                  swizzle != CU_TENSOR_MAP_SWIZZLE_NONE && reinterpret_cast<uintptr_t>(out) % 64 == 0 &&
                  reinterpret_cast<uintptr_t>(base) % 16 == 0 && box[0] % 8 == 0 &&
                  std::cmp_less_equal(2 * box[0], map.swizzle_bytes);
  for (cuuint32_t i = 0; i < rank && is_valid; ++i) {
    map.sizes[i] = sizes[i], map.strides[i] = i == 0 ? 0 : strides[i - 1], map.box[i] = box[i];
    is_valid = sizes[i] - 1 <= UINT32_MAX && box[i] - 1 < 256 && map.strides[i] % 16 == 0 &&
               map.strides[i] >> 40 == 0;
  }
  std::memcpy(out, &map, sizeof(map));
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

cudaError_t heed::emulator::enqueue(cudaStream_t stream, const std::string& name,
                                    const std::function<void()>& work) {
  return attempt([&] {
    if (!gpu().capturing.contains(stream)) return work();
    gpu().graph.names += name + '\n';
    gpu().graph.works.push_back(work);
  });
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

// What nvcc's own code calls. A fat binary's wrapper points to it, and its header gives its size.
void** __cudaRegisterFatBinary(void* wrapper) {
  const char* const binary = static_cast<const char**>(wrapper)[1];
  const std::string_view all(binary, 16 + reinterpret_cast<const uint64_t*>(binary)[1]);
  return reinterpret_cast<void**>(new Module(all.substr(all.find(".version"))));
}
void __cudaRegisterFunction(void** module, const char* stub, char* name) {
  gpu().kernels[stub] = {reinterpret_cast<Module*>(module), name};
}
void __cudaRegisterFatBinaryEnd() {}
void __cudaUnregisterFatBinary() {}
void __cudaRegisterVar() {}
unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  pushed = {grid, block, shared, stream};
  return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  *grid = pushed.gridDim, *block = pushed.blockDim, *shared = pushed.dynamicSmemBytes,
  *stream = pushed.stream;
  return cudaSuccess;
}
cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* stub) {
  return attempt([&] { *kernel = &gpu().kernels.at(stub); });
}
cudaError_t __cudaLaunchKernel(cudaKernel_t kernel, dim3 grid, dim3 block, void** values, size_t shared,
                               cudaStream_t stream) {
  return attempt([&] { launch_kernel(*kernel, {grid, block, shared, stream}, values); });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* stub, void** values) {
  attempt([&] { launch_kernel(gpu().kernels.at(stub), *config, values); });
  return last_error;
}
cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute, int bytes) {
  return attempt([&] { gpu().kernels.at(stub).shared_limit = bytes; });
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*stub*/) {
  *attributes = {.ptxVersion = gpu().arch(), .binaryVersion = gpu().arch()};
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                                   unsigned) {
  *blocks = 1;
  return cudaSuccess;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
  *function = reinterpret_cast<void*>(encode_tensor_map);
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorString(cudaError_t) { return fault.c_str(); }

cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
cudaError_t cudaGetDevice(int* index) { return *index = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int index) {
  return attempt([&] { check(index == 0, "there is one GPU"); });
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*index*/) {
  *properties = {.name = "Emulator", .major = gpu().arch() / 10, .minor = gpu().arch() % 10};
  properties->multiProcessorCount = multiprocessors();
  properties->sharedMemPerBlockOptin = gpu().shared_bytes();
  return cudaSuccess;
}
// CUB asks for the count of multiprocessors.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return *value = multiprocessors(), cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  return *available = *total = kMemoryBytes, cudaSuccess;
}
cudaError_t cudaMalloc(void** block, size_t bytes) {
  *block = bytes > kMemoryBytes ? nullptr : allocate(bytes);
  return *block == nullptr ? cudaErrorMemoryAllocation : cudaSuccess;
}
cudaError_t cudaMallocHost(void** block, size_t bytes) { return cudaMalloc(block, bytes); }
cudaError_t cudaFree(void* block) { return release(block), cudaSuccess; }
cudaError_t cudaFreeHost(void* block) { return cudaFree(block); }
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  return enqueue(stream, "MEMCPY", [=] { std::memmove(to, from, bytes); });
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return enqueue(stream, "MEMSET", [=] {
    if (bytes > 0) std::memset(global_memory(reinterpret_cast<uint64_t>(to), bytes), value, bytes);
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return *stream = reinterpret_cast<cudaStream_t>(new char), cudaSuccess;
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return delete reinterpret_cast<char*>(stream), cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return attempt(
      [&] { check(!gpu().capturing.contains(stream), "a stream is waited for while it captures"); });
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return attempt([&] {
    if (event->is_captured && !gpu().capturing.empty()) gpu().capturing.insert(stream);
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return *event = new CUevent_st{}, cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete event, cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return attempt([&] { *event = {std::chrono::steady_clock::now(), gpu().capturing.contains(stream)}; });
}
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count(),
         cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  return attempt([&] { gpu().capturing = {stream}; });
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  return attempt([&] { gpu().capturing = {}, *graph = new CUgraph_st(std::exchange(gpu().graph, {})); });
}
cudaError_t cudaGraphDebugDotPrint(cudaGraph_t graph, const char* path, unsigned) {
  return std::ofstream(path) << graph->names, cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return *executable = new CUgraphExec_st{*graph}, cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { return delete executable, cudaSuccess; }
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t) {
  return attempt([&] {
    for (const auto& work : executable->works) work();
  });
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
