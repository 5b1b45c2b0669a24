#include "heed.h"

#include <algorithm>
#include <concepts>
#include <memory>
#include <new>
#include <string>

#include "core/portable.h"
#include "core/stream.h"
#include "kernels/attention/gated/gated.h"
#include "kernels/attention/linear/lightning.h"
#include "kernels/attention/neighborhood/neighborhood.h"
#include "kernels/attention/softmax/attention.h"

namespace heed {
namespace {

static_assert(HEED_MAX_RANK == kMaxRank);
static_assert(HEED_BOOL - HEED_FP32 == static_cast<int>(DType::u8), "heed_dtype follows the order of DType");

thread_local std::string last_error;

class CallerAllocator : public Allocator {
 public:
  explicit CallerAllocator(const heed_context& context) : context_(context) {}

  std::shared_ptr<void> allocate(Device device, int64_t bytes) override {
    if (context_.allocate == nullptr || device != device_of(context_)) return system_.allocate(device, bytes);
    constexpr size_t kAlignment = 256;
    size_t room = bytes + kAlignment;
    void* block = nullptr;
    context_.allocate(context_.user, static_cast<int64_t>(room), &block);
    if (block == nullptr)
      throw OutOfMemory(message("no ", device, " memory for ", bytes, " bytes of scratch"));
    return {std::align(kAlignment, bytes, block, room), [](void*) {}};
  }

  static Device device_of(const heed_context& context) {
    return context.device == HEED_CPU ? Device::cpu : Device::cuda;
  }

 private:
  const heed_context& context_;
  Allocator& system_ = current_allocator();
};

template <class Type, class... Versions>
concept OneOf = (std::same_as<Type, Versions> || ...);

// Turns the C structs of one device into kernels, whose fields are in the same order.
struct Translator {
  Device device;

  Tensor tensor(const heed_tensor& x) const {
    if (x.dtype == HEED_ABSENT) return {};
    require(x.dtype >= HEED_FP32 && x.dtype <= HEED_BOOL, "a tensor's dtype must be a heed_dtype, got ",
            x.dtype);
    require(x.rank >= 0 && x.rank <= kMaxRank, "a tensor has at most ", kMaxRank, " axes, got ", x.rank);
    Tensor view =
        Tensor::borrow(x.data, Shape(x.sizes, x.sizes + x.rank), Shape(x.strides, x.strides + x.rank),
                       static_cast<DType>(x.dtype - HEED_FP32), device);
    require(x.data != nullptr || view.count() == 0, "the data of ", view, " is a null pointer");
    return view;
  }

  template <class Call>
  Dropout dropout(const Call& call) const {
    return {.probability = static_cast<float>(call.dropout),
            .state = tensor(call.dropout_state),
            .examples = std::max<int64_t>(call.q.sizes[0], 1)};
  }

  AttentionCall attention(const heed_attention_call& call) const {
    return {.q = tensor(call.q),
            .k = tensor(call.k),
            .v = tensor(call.v),
            .bias = tensor(call.bias),
            .relative_bias = tensor(call.relative_bias),
            .alibi_slopes = tensor(call.alibi_slopes),
            .mask = tensor(call.mask),
            .key_lengths = tensor(call.key_lengths),
            .documents = tensor(call.documents),
            .causal = call.causal != 0,
            .window_left = call.window_left,
            .window_right = call.window_right,
            .scale = static_cast<float>(call.scale),
            .dropout = dropout(call),
            .deterministic = call.deterministic != 0,
            .training = call.training != 0};
  }

  AttentionCall attention(const heed_attention_v2_call& call) const {
    AttentionCall result = attention(call.base);
    result.sinks = tensor(call.sinks);
    result.softcap = static_cast<float>(call.softcap);
    return result;
  }

  AttentionForward kernel(
      const OneOf<heed_attention_forward_arguments, heed_attention_v2_forward_arguments> auto& in) const {
    return {tensor(in.out), tensor(in.lse), attention(in.call)};
  }

  template <OneOf<heed_attention_backward_arguments, heed_attention_v2_backward_arguments> Arguments>
  AttentionBackward kernel(const Arguments& in) const {
    AttentionBackward result = {
        tensor(in.dq),    tensor(in.dk),    tensor(in.dv),  tensor(in.d_bias), tensor(in.d_relative_bias),
        tensor(in.d_out), tensor(in.d_lse), tensor(in.out), tensor(in.lse),    attention(in.call)};
    if constexpr (requires { in.d_sinks; }) result.d_sinks = tensor(in.d_sinks);
    return result;
  }

  LightningCall lightning(const heed_lightning_call& call) const {
    return {.q = tensor(call.q),
            .k = tensor(call.k),
            .v = tensor(call.v),
            .slopes = tensor(call.slopes),
            .initial_state = tensor(call.initial_state),
            .documents = tensor(call.documents),
            .causal = call.causal != 0,
            .normalize = call.normalize != 0,
            .scale = static_cast<float>(call.scale)};
  }

  LightningCall lightning(const heed_lightning_v2_call& call) const {
    LightningCall result = lightning(call.base);
    result.log_decay = tensor(call.log_decay);
    return result;
  }

  LightningForward kernel(
      const OneOf<heed_lightning_forward_arguments, heed_lightning_v2_forward_arguments> auto& in) const {
    return {tensor(in.out), tensor(in.state), lightning(in.call)};
  }

  template <OneOf<heed_lightning_backward_arguments, heed_lightning_v2_backward_arguments> Arguments>
  LightningBackward kernel(const Arguments& in) const {
    LightningBackward result = {tensor(in.dq),
                                tensor(in.dk),
                                tensor(in.dv),
                                tensor(in.d_slopes),
                                tensor(in.d_initial_state),
                                tensor(in.d_out),
                                tensor(in.d_state),
                                lightning(in.call)};
    if constexpr (requires { in.d_log_decay; }) result.d_log_decay = tensor(in.d_log_decay);
    return result;
  }

  GatedCall delta(const heed_delta_call& call) const {
    require(call.beta.dtype != HEED_ABSENT, "attention: the delta rule needs beta");
    return {tensor(call.q),         tensor(call.k),
            tensor(call.v),         tensor(call.beta),
            tensor(call.log_decay), tensor(call.initial_state),
            tensor(call.documents), static_cast<float>(call.scale)};
  }

  GatedForward kernel(const heed_delta_forward_arguments& in) const {
    return {tensor(in.out), tensor(in.state), delta(in.call)};
  }

  GatedBackward kernel(const heed_delta_backward_arguments& in) const {
    return {tensor(in.dq),     tensor(in.dk),          tensor(in.dv),
            tensor(in.d_beta), tensor(in.d_log_decay), tensor(in.d_initial_state),
            tensor(in.d_out),  tensor(in.d_state),     delta(in.call)};
  }

  static Neighborhood window(const heed_neighborhood& n, const heed_tensor& tokens) {
    const int64_t axes = std::clamp<int64_t>(tokens.rank, 4, 6) - 3;  // The kernel refuses any other rank.
    return {Shape(n.window, n.window + axes), Shape(n.dilation, n.dilation + axes),
            Shape(n.stride, n.stride + axes), std::vector<bool>(n.causal, n.causal + axes)};
  }

  NeighborhoodCall neighborhood(const heed_neighborhood_call& call) const {
    return {.q = tensor(call.q),
            .k = tensor(call.k),
            .v = tensor(call.v),
            .relative_bias = tensor(call.relative_bias),
            .neighborhood = window(call.neighborhood, call.q),
            .scale = static_cast<float>(call.scale),
            .dropout = dropout(call),
            .deterministic = call.deterministic != 0};
  }

  NeighborhoodForward kernel(const heed_neighborhood_forward_arguments& in) const {
    return {tensor(in.out), tensor(in.lse), neighborhood(in.call)};
  }

  NeighborhoodBackward kernel(const heed_neighborhood_backward_arguments& in) const {
    return {tensor(in.dq),    tensor(in.dk),  tensor(in.dv),  tensor(in.d_relative_bias), tensor(in.d_out),
            tensor(in.d_lse), tensor(in.out), tensor(in.lse), neighborhood(in.call)};
  }

  auto kernel(const OneOf<heed_neighborhood_v2_forward_arguments,
                          heed_neighborhood_v2_backward_arguments> auto& in) const {
    auto result = kernel(in.base);
    result.call.softcap = static_cast<float>(in.softcap);
    return result;
  }

  NeighborhoodScores kernel(const heed_neighborhood_scores_arguments& in) const {
    return {tensor(in.out),
            tensor(in.q),
            tensor(in.k),
            tensor(in.relative_bias),
            window(in.neighborhood, in.q),
            static_cast<float>(in.unused)};
  }

  NeighborhoodSum kernel(const heed_neighborhood_sum_arguments& in) const {
    return {tensor(in.out),
            tensor(in.table),
            tensor(in.weights),
            tensor(in.x),
            window(in.neighborhood, in.weights),
            in.to_keys != 0};
  }
};

heed_status failure(heed_status status, const std::exception& error) {
  last_error = error.what();
  return status;
}

template <class Arguments>
heed_status run(const heed_context* context, const Arguments* arguments) {
  try {
    require(context != nullptr && arguments != nullptr, "the context and the arguments must not be null");
    const Device device = CallerAllocator::device_of(*context);
    if (device == Device::cuda) {
      require(kHasCuda, "the tensors are on cuda:", context->device,
              ", but heed was built without CUDA. Put nvcc (CUDA 12 or later) on PATH and build it again: "
              "pip install --force-reinstall --no-deps --no-cache-dir SOURCE");
      select_gpu(static_cast<int>(context->device));
    }
    CallerAllocator allocator(*context);
    const AllocatorScope scratch(allocator);
    const StreamScope stream(static_cast<StreamHandle>(context->stream));
    launch(Translator{device}.kernel(*arguments));
    return HEED_OK;
  } catch (const InputError& error) {
    return failure(HEED_WRONG_ARGUMENT, error);
  } catch (const OutOfMemory& error) {
    return failure(HEED_OUT_OF_MEMORY, error);
  } catch (const std::bad_alloc& error) {
    return failure(HEED_OUT_OF_MEMORY, error);
  } catch (const std::exception& error) {
    return failure(HEED_FAILED, error);
  }
}

}  // namespace
}  // namespace heed

#define HEED_ENTRY(name)                                                             \
  heed_status name(const heed_context* context, const name##_arguments* arguments) { \
    return heed::run(context, arguments);                                            \
  }

HEED_ENTRY(heed_attention_forward)
HEED_ENTRY(heed_attention_backward)
HEED_ENTRY(heed_attention_v2_forward)
HEED_ENTRY(heed_attention_v2_backward)
HEED_ENTRY(heed_lightning_forward)
HEED_ENTRY(heed_lightning_backward)
HEED_ENTRY(heed_lightning_v2_forward)
HEED_ENTRY(heed_lightning_v2_backward)
HEED_ENTRY(heed_delta_forward)
HEED_ENTRY(heed_delta_backward)
HEED_ENTRY(heed_neighborhood_forward)
HEED_ENTRY(heed_neighborhood_backward)
HEED_ENTRY(heed_neighborhood_v2_forward)
HEED_ENTRY(heed_neighborhood_v2_backward)
HEED_ENTRY(heed_neighborhood_scores)
HEED_ENTRY(heed_neighborhood_sum)

const char* heed_last_error() { return heed::last_error.c_str(); }
int heed_api_version() { return HEED_API_VERSION; }
int heed_has_cuda() { return heed::kHasCuda ? 1 : 0; }
