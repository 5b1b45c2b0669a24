#include "trial.h"

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "core/stream.h"

#if HEED_HAS_CUDA
#include "core/cuda_check.h"
#endif

namespace heed::test {
namespace {

reference::Array array_of(const Tensor& x) {
  if (!x) return {};
  reference::Array array = {{1, 1, 1, 1}, values_of(x)};
  std::ranges::copy(x.shape(), array.shape.end() - x.rank());
  return array;
}

template <class T>
double rounded(double x) {
  return static_cast<float>(T(static_cast<float>(x)));
}

// NaN counts as an infinite error.
double largest_error(const Values& actual, const Values& expected) {
  double largest = 0;
  for (size_t i = 0; i < actual.size(); ++i) {
    const double error = actual[i] == expected[i] ? 0 : std::abs(actual[i] - expected[i]);
    largest = std::isnan(error) ? HUGE_VAL : std::max(largest, error);
  }
  return largest;
}

double size_of_values(const Values& values) {
  double size = 1;
  for (const double value : values) size = std::isfinite(value) ? std::max(size, std::abs(value)) : size;
  return size;
}

void set_variable(const char* name, const std::string& value) {
  value.empty() ? unsetenv(name) : setenv(name, value.c_str(), 1);
}

}  // namespace

ScopedVariable::ScopedVariable(const char* name, const std::string& value) : name_(name) {
  if (const char* found = std::getenv(name)) previous_ = found;
  set_variable(name, value);
}

ScopedVariable::~ScopedVariable() { set_variable(name_, previous_); }

std::string kernels_queued_by(const std::function<void()>& body) {
  Pool pool;
  const AllocatorScope from_pool(pool);
  const Stream stream(Device::cuda);
  synchronize(Device::cuda);
  const StreamScope on_stream(stream);
  body();  // which fills the pool, and builds any plan
  synchronize(Device::cuda);
  const auto path = std::filesystem::temp_directory_path() / message("heed-graph-", getpid(), ".dot");
#if HEED_HAS_CUDA
  cudaGraph_t graph = nullptr;
  check_cuda(cudaStreamBeginCapture(current_stream(), cudaStreamCaptureModeRelaxed), "capturing");
  body();
  check_cuda(cudaStreamEndCapture(current_stream(), &graph), "capturing");
  check_cuda(cudaGraphDebugDotPrint(graph, path.c_str(), 0), "describing a graph");
  check_cuda(cudaGraphDestroy(graph), "destroying a graph");
#endif
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  std::filesystem::remove(path);
  return text.str();
}

Tensor laid_out(const Tensor& x, Layout layout) {
  if (layout == Layout::bhtd) return x;
  const auto room = [&](const Shape& shape) {
    const Tensor nan = poisoned(shape, DType::f32, x.device());  // shows a read beside the elements
    return is_float(x.dtype()) ? cast(nan, x.dtype()) : Tensor::zeros(shape, x.dtype(), x.device());
  };
  const int64_t b = x.size(0);
  const int64_t h = x.size(1);
  const int64_t t = x.size(2);
  const int64_t d = x.size(3);
  Tensor result = layout == Layout::bthd         ? room({b, t, h, d}).transpose(1, 2)
                  : layout == Layout::packed     ? room({b, t, 3 * h, d}).slice(2, h, 2 * h).transpose(1, 2)
                  : layout == Layout::odd_offset ? room({b, h, t, d + 3}).slice(3, 1, d + 1)
                                                 : room({b, h, d, t}).transpose(2, 3);
  copy(result, x);
  return result;
}

Trial::Trial(const Sizes& s, DType dtype, Device device, Layout layout, unsigned seed) : seed_(seed * 100) {
  const auto make = [&](int64_t heads, int64_t length, int64_t dim) {
    return laid_out(random_tensor({s.batch, heads, length, dim}, dtype, device, ++seed_), layout);
  };
  for (Tensor* x : {&call.q, &dq}) *x = make(s.heads, s.queries, s.dim);
  for (Tensor* x : {&call.k, &dk}) *x = make(s.key_heads, s.keys, s.dim);
  for (Tensor* x : {&call.v, &dv}) *x = make(s.key_heads, s.keys, s.value_dim);
  for (Tensor* x : {&out, &d_out}) *x = make(s.heads, s.queries, s.value_dim);
  lse = Tensor::empty({s.batch, s.heads, s.queries}, DType::f32, device);
  call.scale = 1 / std::sqrt(static_cast<float>(s.dim));
}

Tensor Trial::random(const Shape& shape, float deviation) {
  return random_tensor(shape, call.q.dtype(), call.q.device(), ++seed_, deviation);
}

void Trial::set_bias(const Tensor& bias) {
  call.bias = bias;
  d_bias = empty_like(bias);
}

void Trial::set_table(const Tensor& table) {
  call.relative_bias = table;
  d_relative_bias = empty_like(table);
}

void Trial::set_sinks(const Tensor& sinks) {
  call.sinks = sinks;
  d_sinks = empty_like(sinks);
}

void Trial::set_memory(int64_t count, DType dtype) {
  call.memory_keys = cast(random({call.k.size(1), count, call.k.size(3)}), dtype);
  call.memory_values = cast(random({call.v.size(1), count, call.v.size(3)}), dtype);
  call.memory_site = 5;
  d_memory_keys = empty_like(call.memory_keys);
  d_memory_values = empty_like(call.memory_values);
}

void Trial::set_dropout(float probability, int64_t step, uint32_t site) {
  const Tensor state = Tensor::from(std::vector<int64_t>{7, step, 0}, {3}, call.q.device());
  call.dropout = {probability, state, site, std::max<int64_t>(call.q.size(0), 1)};
}

void Trial::run() const {
  for (const Tensor& x :
       {out, lse, dq, dk, dv, d_bias, d_relative_bias, d_sinks, d_memory_keys, d_memory_values}) {
    if (x) fill(x, NAN);
  }
  launch(AttentionForward{out, lse, call});
  launch<AttentionBackward>(*this);
}

reference::Attention Trial::oracle() const {
  const auto factors_of = [&](const Dropout& dropout, const Tensor& keys) -> reference::Array {
    if (!dropout || !keys) return {};
    const Tensor factors = poisoned(with_width(out.shape(), keys.size(-2)), DType::f32, lse.device());
    launch(AttentionDropoutFactors{factors, dropout});
    return array_of(factors);
  };
  return {array_of(call.q),
          array_of(call.k),
          array_of(call.v),
          array_of(call.bias),
          array_of(call.relative_bias),
          array_of(call.alibi_slopes),
          array_of(call.mask),
          array_of(call.key_lengths),
          array_of(call.documents),
          factors_of(call.dropout, call.k),
          array_of(d_out),
          array_of(d_lse),
          call.causal,
          call.window_left,
          call.window_right,
          call.scale,
          call.softcap,
          array_of(call.sinks),
          array_of(call.memory_keys),
          array_of(call.memory_values),
          factors_of(call.memory_dropout(), call.memory_keys)};
}

testing::AssertionResult Trial::matches(const reference::Attention& expected, bool chance) const {
  using Result = reference::Attention::Result;
  const DType dtype = call.q.dtype();
  const Result exact = expected.run();
  const Result naive = dtype == DType::f32
                           ? Result{}
                           : expected.run(dtype == DType::f16 ? rounded<Float16> : rounded<BFloat16>);
  struct Part {
    const char* name;
    const Tensor& actual;
    reference::Array Result::*values;
    reference::Array Result::*size;
  };
  for (const Part& part :
       {Part{"out", out, &Result::out, &Result::out},
        {"lse", lse, &Result::lse, &Result::lse},
        {"dq", dq, &Result::dq, &Result::dq},
        {"dk", dk, &Result::dk, &Result::dk},
        {"dv", dv, &Result::dv, &Result::dv},
        {"d_bias", d_bias, &Result::d_bias, &Result::d_bias_terms},
        {"d_relative_bias", d_relative_bias, &Result::d_table, &Result::d_table_terms},
        {"d_sinks", d_sinks, &Result::d_sinks, &Result::d_sink_terms},
        {"d_memory_keys", d_memory_keys, &Result::d_memory_keys, &Result::d_memory_keys},
        {"d_memory_values", d_memory_values, &Result::d_memory_values, &Result::d_memory_values}}) {
    if (!part.actual) continue;
    const Values& right = (exact.*part.values).values;
    double allowed = 1e-4 * size_of_values(right);
    if (dtype != DType::f32) {
      const double epsilon = dtype == DType::f16 ? 0x1p-11 : 0x1p-8;
      allowed = 2 * largest_error((naive.*part.values).values, right) + 1e-5;
      if (chance) allowed += 4 * epsilon * size_of_values((exact.*part.size).values);
    }
    const double error = largest_error(values_of(part.actual), right);
    if (error <= allowed && std::isfinite(allowed)) continue;
    const AttentionKernel kernel = attention_kernel(call, static_cast<bool>(d_lse));
    return testing::AssertionFailure()
           << part.name << " is off by " << error << ", more than " << allowed << ", for q " << call.q
           << ", v " << call.v << ", bias " << call.bias << ", mask " << call.mask << ", softcap "
           << call.softcap << (call.has_extra_keys() ? ", extra keys" : "")
           << (call.dropout ? ", dropout" : "") << ", kernel " << kernel.name << ' ' << kernel.backward;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult Trial::is_right(bool chance) const {
  run();
  return matches(oracle(), chance);
}

}  // namespace heed::test
