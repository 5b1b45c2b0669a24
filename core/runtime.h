// The calls into the CUDA runtime that core makes. The build links runtime_cuda.cpp or runtime_absent.cpp,
// so no other file needs a conditional. They also define device.h's gpu_count, select_gpu and current_gpu.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "core/device.h"
#include "core/stream.h"

namespace heed::runtime {

GpuInfo gpu_info();
int64_t available_memory();

std::shared_ptr<void> allocate(int64_t bytes);  // null when the GPU is full
std::shared_ptr<void> allocate_pinned(int64_t bytes);
void copy(void* to, const void* from, int64_t bytes, StreamHandle stream);
void zero(void* to, int64_t bytes, StreamHandle stream);

std::shared_ptr<CUstream_st> make_stream();
void synchronize(StreamHandle stream);

std::shared_ptr<CUevent_st> make_event();
void record(CUevent_st* event, StreamHandle stream);
void wait(CUevent_st* event, StreamHandle stream);
void synchronize(CUevent_st* event);
double milliseconds_between(CUevent_st* start, CUevent_st* end);

std::shared_ptr<CUgraphExec_st> capture(StreamHandle stream, const std::function<void()>& work);
void replay(CUgraphExec_st* graph, StreamHandle stream);

}  // namespace heed::runtime
