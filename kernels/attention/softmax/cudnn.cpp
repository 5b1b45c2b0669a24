// Dense attention by cuDNN.
#include "kernels/attention/softmax/tiers.h"

#ifdef HEED_CUDNN_LIBRARY

#include <cudnn.h>

#include <map>
#include <mutex>

#include "core/cuda_check.h"
#include "core/stream.h"
#include "kernels/gpu/cudnn.h"
#include "kernels/gpu/support.h"

// The frontend's own dynamic loading insists on a shared CUDA runtime, so its calls are redirected here.
#define HEED_FROM_CUDNN(name) reinterpret_cast<decltype(&::name)>(heed::cudnn_symbol(#name))
#define cudnnBackendCreateDescriptor HEED_FROM_CUDNN(cudnnBackendCreateDescriptor)
#define cudnnBackendDestroyDescriptor HEED_FROM_CUDNN(cudnnBackendDestroyDescriptor)
#define cudnnBackendExecute HEED_FROM_CUDNN(cudnnBackendExecute)
#define cudnnBackendFinalize HEED_FROM_CUDNN(cudnnBackendFinalize)
#define cudnnBackendGetAttribute HEED_FROM_CUDNN(cudnnBackendGetAttribute)
#define cudnnBackendSetAttribute HEED_FROM_CUDNN(cudnnBackendSetAttribute)
#define cudnnCreate HEED_FROM_CUDNN(cudnnCreate)
#define cudnnGetErrorString HEED_FROM_CUDNN(cudnnGetErrorString)
#define cudnnGetLastErrorString HEED_FROM_CUDNN(cudnnGetLastErrorString)
#define cudnnGetStream HEED_FROM_CUDNN(cudnnGetStream)
#define cudnnGetVersion HEED_FROM_CUDNN(cudnnGetVersion)
#define cudnnSetStream HEED_FROM_CUDNN(cudnnSetStream)
// Attention calls none of these four, but a build without optimisation still refers to them.
#define cudnnCreateFilterDescriptor HEED_FROM_CUDNN(cudnnCreateFilterDescriptor)
#define cudnnDestroyFilterDescriptor HEED_FROM_CUDNN(cudnnDestroyFilterDescriptor)
#define cudnnReorderFilterAndBias HEED_FROM_CUDNN(cudnnReorderFilterAndBias)
#define cudnnSetFilterNdDescriptor HEED_FROM_CUDNN(cudnnSetFilterNdDescriptor)
#define CUDNN_FRONTEND_SKIP_JSON_LIB
#define NV_CUDNN_FRONTEND_DISABLE_LOGGING
#include <cudnn_frontend.h>

namespace heed::flash {
namespace {

namespace fe = cudnn_frontend;

// A tensor's place in Operands, and one less than its id in the graph. Forward has those before kDOut.
enum Operand : uint8_t { kQ, kK, kV, kOut, kDOut, kDq, kDk, kDv, kLse };
constexpr int64_t kSlopesId = 1 << 20;  // set after the graph has listed the ids in use, so far from its own
using Operands = std::vector<Tensor>;

// The stride of an axis of size 1 means nothing, but cuDNN checks it too.
Shape strides_of(const Tensor& x) {
  Shape strides = x.strides();
  int64_t extent = 1;
  for (int i = 0; i < 4; ++i) extent = std::max(extent, x.size(i) == 1 ? 1 : x.size(i) * strides[i]);
  for (int i = 0; i < 3; ++i) strides[i] = x.size(i) == 1 ? extent : strides[i];
  return strides;
}

bool is_usable(const Tensor& x) {
  const Shape strides = x ? strides_of(x) : Shape{0};
  for (int i = 0; i < std::ssize(strides); ++i) {
    if (strides[i] <= 0 || strides[i] * x.size(i) > INT32_MAX) return false;
  }
  return Strided(x).has_aligned_rows();
}

Operands operands_of(const AttentionForward& f) { return {f.call.q, f.call.k, f.call.v, f.out}; }
Operands operands_of(const AttentionBackward& b) {
  return {b.call.q, b.call.k, b.call.v, b.out, b.d_out, b.dq, b.dk, b.dv};
}

// cuDNN's own ALiBi has fixed slopes. This is the same graph, which it recognises, on the caller's.
auto causal_alibi(int64_t heads, int64_t length) {
  return [=](const std::shared_ptr<fe::graph::Graph>& graph,
             std::shared_ptr<fe::graph::Tensor_attributes> scores) {
    namespace modifiers = fe::graph::attn::score_modifiers;
    std::shared_ptr<fe::graph::Tensor_attributes> slopes;
    int64_t slope_bytes = 0;
    scores = modifiers::alibi_mask(graph, scores, slopes, heads, slope_bytes);
    slopes->set_uid(kSlopesId);
    return modifiers::sliding_window_mask(graph, scores, fe::DiagonalAlignment_t::TOP_LEFT, {}, 0, length,
                                          length, nullptr, nullptr);
  };
}

// Forward and backward have attribute classes with the same methods.
template <class Attributes>
Attributes attributes_of(const AttentionCall& call) {
  Attributes attributes;
  attributes.set_attn_scale(call.scale);
  if (call.alibi_slopes) {
    attributes.set_score_mod(causal_alibi(call.q.size(1), call.q.size(2)));
  } else if (call.causal) {
    const bool is_square = call.q.size(2) == call.k.size(2);
    attributes.set_diagonal_alignment(is_square ? fe::DiagonalAlignment_t::TOP_LEFT
                                                : fe::DiagonalAlignment_t::BOTTOM_RIGHT);
    attributes.set_diagonal_band_right_bound(0);
    if (left_limit(call) >= 0)
      attributes.set_diagonal_band_left_bound(static_cast<int>(left_limit(call)) + 1);
  }
  return attributes;
}

void describe(fe::graph::Graph& graph, const AttentionCall& call, const Operands& operands) {
  graph.set_io_data_type(call.q.dtype() == DType::f16 ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16)
      .set_intermediate_data_type(fe::DataType_t::FLOAT)
      .set_compute_data_type(fe::DataType_t::FLOAT);
  const auto lay_out = [&](fe::graph::Tensor_attributes & tensor, Operand id) -> auto& {
    tensor.set_uid(id + 1);
    if (id != kLse) return tensor.set_dim(operands[id].shape()).set_stride(strides_of(operands[id]));
    const Shape shape = {call.q.size(0), call.q.size(1), call.q.size(2), 1};
    return tensor.set_dim(shape).set_stride(contiguous_strides(shape)).set_data_type(fe::DataType_t::FLOAT);
  };
  const auto input = [&](Operand id) {
    fe::graph::Tensor_attributes tensor;
    return graph.tensor(lay_out(tensor, id));
  };
  if (operands.size() == kDOut) {
    auto attributes = attributes_of<fe::graph::SDPA_attributes>(call).set_generate_stats(true);
    const auto [out, lse] = graph.sdpa(input(kQ), input(kK), input(kV), attributes);
    lay_out(*out, kOut).set_output(true);
    lay_out(*lse, kLse).set_output(true);
  } else {
    auto attributes = attributes_of<fe::graph::SDPA_backward_attributes>(call);
    attributes.set_deterministic_algorithm(is_deterministic(call));
    const auto [dq, dk, dv] = graph.sdpa_backward(input(kQ), input(kK), input(kV), input(kOut), input(kDOut),
                                                  input(kLse), attributes);
    lay_out(*dq, kDq).set_output(true);
    lay_out(*dk, kDk).set_output(true);
    lay_out(*dv, kDv).set_output(true);
  }
}

std::string refusal_of(fe::error_t& status) {
  const std::string text = status.get_message();
  return "cuDNN declined: " + text.substr(0, text.find('\n'));
}

struct Plan {
  fe::graph::Graph graph;
  std::string refusal;
};

// A handle serves one thread at a time, so `mutex` is held while one is in use.
struct Session {
  std::mutex mutex;
  std::map<int, cudnnHandle_t> handles;  // by GPU
  std::map<Shape, Plan> plans;

  Plan& plan(const AttentionCall& call, const Operands& operands) {
    Shape key = {current_gpu(),
                 static_cast<int>(call.q.dtype()),
                 call.causal ? 1 : 0,
                 left_limit(call),
                 call.alibi_slopes ? 1 : 0,
                 is_deterministic(call) ? 1 : 0,
                 std::bit_cast<int32_t>(call.scale)};
    for (const Tensor& x : operands) {
      for (const Shape& part : {x.shape(), strides_of(x)}) key.insert(key.end(), part.begin(), part.end());
    }
    const auto [entry, is_new] = plans.try_emplace(key);
    if (is_new) entry->second.refusal = build(entry->second.graph, call, operands);
    return entry->second;
  }

  std::string build(fe::graph::Graph& graph, const AttentionCall& call, const Operands& operands) try {
    check_cuda(cudaSetDevice(current_gpu()), "selecting the GPU");  // gives a new thread the driver's context
    cudnnHandle_t& handle = handles[current_gpu()];
    if (handle == nullptr && cudnnCreate(&handle) != CUDNN_STATUS_SUCCESS) return "cuDNN could not start";
    describe(graph, call, operands);
    if (auto status = graph.build(handle, {fe::HeurMode_t::A}); status.is_bad()) {
      return refusal_of(status);
    }
    const bool is_too_large = is_deterministic(call) && graph.get_workspace_size() > kMostCudnnWorkspace;
    return is_too_large ? "cuDNN needs more than 1 GiB to be deterministic" : "";
  } catch (const std::exception& error) {
    return message("cuDNN declined: ", error.what());
  }
};

// Never destroyed: at exit the driver may be gone already.
Session& session() {
  static auto* const only = new Session;
  return *only;
}

// Operands from `first_result` on are written. A dense stand-in takes the place of any that cuDNN cannot use.
// A plan that fails to start refuses from then on, and this returns false.
bool execute(const AttentionCall& call, const Operands& given, Operand first_result, const Tensor& lse) {
  Operands operands = given;
  for (int id = 0; id < std::ssize(given); ++id) {
    if (!is_usable(given[id]))
      operands[id] = id < first_result ? aligned_copy(given[id]) : empty_like(given[id]);
  }
  std::unique_lock lock(session().mutex);
  Plan& plan = session().plan(call, operands);
  if (!plan.refusal.empty()) return false;
  lock.unlock();  // The allocator may be Python's, and wait for a thread that is waiting here.
  const Tensor workspace = Tensor::empty({plan.graph.get_workspace_size()}, DType::u8, Device::cuda);
  const Tensor slopes =
      call.alibi_slopes ? Tensor::empty({call.q.size(1)}, DType::f32, Device::cuda) : Tensor();
  std::unordered_map<int64_t, void*> addresses = {{kLse + 1, lse.raw()}};
  if (slopes) {
    copy(slopes, call.alibi_slopes);
    addresses[kSlopesId] = slopes.raw();
  }
  for (int id = 0; id < std::ssize(operands); ++id) addresses[id + 1] = operands[id].raw();

  lock.lock();
  cudnnHandle_t handle = session().handles[current_gpu()];
  if (cudnnSetStream(handle, current_stream()) != CUDNN_STATUS_SUCCESS)
    throw Error("cuDNN refused the stream");
  auto status = plan.graph.execute(handle, addresses, workspace.raw());
  if (status.is_bad()) plan.refusal = refusal_of(status);
  lock.unlock();
  for (int id = first_result; status.is_good() && id < std::ssize(given); ++id) {
    if (operands[id].raw() != given[id].raw()) copy(given[id], operands[id]);
  }
  return status.is_good();
}

std::string objection(const AttentionCall& call, Operands operands, const TierTarget& target) {
  if (cudnn_library() == nullptr) return "libcudnn.so.9 was not found";
  static const auto version = static_cast<int64_t>(cudnnGetVersion());
  std::string refusal =
      cudnn_version_refusal(target.gpu.arch, version, call.training && is_deterministic(call));
  if (!refusal.empty()) return refusal;
  // There the frontend's backward copies lengths from a temporary on the host, which a graph cannot replay.
  if (call.training && version <= 91500 && call.k.size(2) % 128 != 0)
    return "cuDNN up to 9.15 needs keys in multiples of 128";
  if (!target.asks_cudnn) return "";
  for (Tensor& x : operands) {
    if (!is_usable(x))
      x = Tensor::borrow(nullptr, x.shape(), contiguous_strides(x.shape()), x.dtype(), x.device());
  }
  const std::scoped_lock lock(session().mutex);
  return session().plan(call, operands).refusal;
}

}  // namespace

std::string cudnn_objection(const AttentionForward& forward, const TierTarget& target) {
  return objection(forward.call, operands_of(forward), target);
}

std::string cudnn_objection(const AttentionBackward& backward, const TierTarget& target) {
  return objection(backward.call, operands_of(backward), target);
}

void cudnn_forward(const AttentionForward& forward) {
  if (!execute(forward.call, operands_of(forward), kOut, forward.lse)) kTiers.forward(forward);
}

void cudnn_backward(const AttentionBackward& backward) {
  if (!execute(backward.call, operands_of(backward), kDq, backward.lse)) kTiers.backward(backward);
}

}  // namespace heed::flash

#else

namespace heed::flash {

constexpr const char* kAbsent = "heed was built without cuDNN";
std::string cudnn_objection(const AttentionForward& /*forward*/, const TierTarget& /*target*/) {
  return kAbsent;
}
std::string cudnn_objection(const AttentionBackward& /*backward*/, const TierTarget& /*target*/) {
  return kAbsent;
}
void cudnn_forward(const AttentionForward& /*forward*/) { throw Error(kAbsent); }
void cudnn_backward(const AttentionBackward& /*backward*/) { throw Error(kAbsent); }

}  // namespace heed::flash

#endif
