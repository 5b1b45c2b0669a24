#include "core/error.h"
#include "core/runtime.h"

namespace heed::runtime {
namespace {

[[noreturn]] void absent() {
  refuse("this build of heed has no CUDA; install the CUDA toolkit, 12 or later, and build it again");
}

}  // namespace

GpuInfo gpu_info() { absent(); }
int64_t available_memory() { absent(); }
std::shared_ptr<void> allocate(int64_t) { absent(); }
std::shared_ptr<void> allocate_pinned(int64_t) { absent(); }
void copy(void*, const void*, int64_t, StreamHandle) { absent(); }
void zero(void*, int64_t, StreamHandle) { absent(); }
std::shared_ptr<CUstream_st> make_stream() { absent(); }
void synchronize(StreamHandle) { absent(); }
std::shared_ptr<CUevent_st> make_event() { absent(); }
void record(CUevent_st*, StreamHandle) { absent(); }
void wait(CUevent_st*, StreamHandle) { absent(); }
void synchronize(CUevent_st*) { absent(); }
double milliseconds_between(CUevent_st*, CUevent_st*) { absent(); }
std::shared_ptr<CUgraphExec_st> capture(StreamHandle, const std::function<void()>&) { absent(); }
void replay(CUgraphExec_st*, StreamHandle) { absent(); }

}  // namespace heed::runtime

int heed::gpu_count() { return 0; }
void heed::select_gpu(int) { runtime::absent(); }
int heed::current_gpu() { runtime::absent(); }
