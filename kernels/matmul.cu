// cuBLASLt is column-major, so it is asked for the transpose: outᵀ = bᵀ · aᵀ.
#include <cublasLt.h>

#include <array>
#include <map>

#include "kernels/fp8.h"
#include "kernels/gpu/cuda.cuh"
#include "kernels/gpu/support.h"
#include "kernels/matmul.h"

namespace heed {
namespace {

constexpr size_t kWorkspaceBytes = 32 << 20;  // what NVIDIA advises for Hopper
constexpr int64_t kMostMatrices = 32768;      // in one call: some kernels put the stack on a 16-bit grid axis

void check_blas(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw Error(message("cuBLAS failed: ", cublasLtGetStatusString(status)));
}

template <class Object, class... Parameters, class... Arguments>
std::shared_ptr<Object> make(cublasStatus_t (*create)(Object**, Parameters...),
                             cublasStatus_t (*destroy)(Object*), Arguments... arguments) {
  Object* object = nullptr;
  check_blas(create(&object, arguments...));
  return {object, destroy};
}

template <class Setter, class Object, class Attribute, class Value>
void set(Setter setter, const std::shared_ptr<Object>& object, Attribute attribute, Value value) {
  check_blas(setter(object.get(), attribute, &value, sizeof(value)));
}

cudaDataType type_of(DType dtype) {
  return dtype == DType::f32 ? CUDA_R_32F : dtype == DType::bf16 ? CUDA_R_16BF : CUDA_R_16F;
}
cudaDataType type_of(Fp8 format) { return format == Fp8::e4m3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2; }

// All that cuBLASLt's choice of algorithm depends on.
struct Matrix {
  cudaDataType type;
  int64_t count, rows, columns, leading, spacing;
  bool transposed;
  uint32_t alignment;

  explicit Matrix(const BlasOperand& x) : Matrix(x, type_of(x.stack.dtype())) {}
  Matrix(const BlasOperand& x, cudaDataType element)
      : type(element),
        count(x.stack.size(0)),
        rows(x.stack.size(x.transposed ? 1 : 2)),
        columns(x.stack.size(x.transposed ? 2 : 1)),
        leading(x.leading),
        spacing(count > 1 ? x.stack.stride(0) : 0),
        transposed(x.transposed),
        alignment(1U << std::countr_zero(reinterpret_cast<uintptr_t>(x.stack.raw()) |
                                         spacing * size_of(x.stack.dtype()) | 256)) {}

  auto operator<=>(const Matrix&) const = default;

  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> layout() const {
    auto result = make(cublasLtMatrixLayoutCreate, cublasLtMatrixLayoutDestroy, type, rows, columns, leading);
    set(cublasLtMatrixLayoutSetAttribute, result, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
        static_cast<int32_t>(count));
    set(cublasLtMatrixLayoutSetAttribute, result, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, spacing);
    return result;
  }
};

struct Problem {
  Matrix first, second, out;
  bool has_bias;
  bool tf32;

  auto operator<=>(const Problem&) const = default;
};

// What differs between the matmuls that share a plan. Those that a matmul does not have are null.
struct Addresses {
  const void *first, *second;
  void* out;
  const void *bias, *first_unit = nullptr, *second_unit = nullptr;
};

cublasLtHandle_t handle() {
  static const cublasLtHandle_t shared = [] {
    cublasLtHandle_t created = nullptr;
    check_blas(cublasLtCreate(&created));
    return created;
  }();
  return shared;
}

struct Plan {
  std::shared_ptr<cublasLtMatmulDescOpaque_t> operation;
  std::shared_ptr<cublasLtMatrixLayoutOpaque_t> first, second, out;
  cublasLtMatmulHeuristicResult_t choice = {};

  Plan(const Problem& problem, const Addresses& addresses)
      : operation(make(cublasLtMatmulDescCreate, cublasLtMatmulDescDestroy,
                       problem.tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F)),
        first(problem.first.layout()),
        second(problem.second.layout()),
        out(problem.out.layout()) {
    describe(CUBLASLT_MATMUL_DESC_TRANSA, problem.first.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    describe(CUBLASLT_MATMUL_DESC_TRANSB, problem.second.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (problem.has_bias) describe(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    // Forward sums are short enough for the tensor cores' own, narrower accumulators. Those of gradients are
    // not.
    if (problem.second.type == CUDA_R_8F_E4M3) describe(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{1});
    point_to(addresses);

    const auto wishes = make(cublasLtMatmulPreferenceCreate, cublasLtMatmulPreferenceDestroy);
    const auto wish = [&](auto attribute, auto value) {
      set(cublasLtMatmulPreferenceSetAttribute, wishes, attribute, value);
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, kWorkspaceBytes);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.first.alignment);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.second.alignment);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.out.alignment);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.out.alignment);
    // A matmul that is split along K must add its parts in fp32, in a fixed order.
    wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    int found = 0;
    check_blas(cublasLtMatmulAlgoGetHeuristic(handle(), operation.get(), first.get(), second.get(), out.get(),
                                              out.get(), wishes.get(), 1, &choice, &found));
    if (found == 0) throw Error("cuBLAS has no algorithm for a matmul");
  }

  template <class Value>
  void describe(cublasLtMatmulDescAttributes_t attribute, Value value) const {
    set(cublasLtMatmulDescSetAttribute, operation, attribute, value);
  }

  void point_to(const Addresses& addresses) const {
    if (addresses.bias != nullptr) describe(CUBLASLT_MATMUL_DESC_BIAS_POINTER, addresses.bias);
    if (addresses.first_unit == nullptr) return;
    describe(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, addresses.first_unit);
    describe(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, addresses.second_unit);
  }
};

// out = alpha · first · second + beta · addend, which is laid out and aligned as `out` is, and may be `out`.
void multiply(const Problem& problem, const Addresses& addresses, float alpha, const void* addend,
              float beta) {
  thread_local std::map<Problem, Plan> plans;
  const Plan& plan = plans.try_emplace(problem, problem, addresses).first->second;
  plan.point_to(addresses);
  const Tensor workspace = Tensor::empty({kWorkspaceBytes}, DType::u8, Device::cuda);
  check_blas(cublasLtMatmul(handle(), plan.operation.get(), &alpha, addresses.first, plan.first.get(),
                            addresses.second, plan.second.get(), &beta, addend, plan.out.get(), addresses.out,
                            plan.out.get(), &plan.choice.algo, workspace.raw(), kWorkspaceBytes,
                            current_stream()));
}

// The epilogue reads a bias in whole vectors.
Tensor aligned(const Tensor& bias) {
  if (is_aligned(bias)) return bias;
  const Tensor moved = empty_like(bias);
  moved.copy_from(bias);
  return moved;
}

}  // namespace

void Matmul::cuda() const {
  if (out.count() == 0 || multiply_thin(*this)) return;
  if (out.rank() == 3 && out.size(0) > kMostMatrices) {
    for (int64_t begin = 0; begin < out.size(0); begin += kMostMatrices) {
      const auto part = [&](const Tensor& x) {
        return x.slice(0, begin, std::min(begin + kMostMatrices, x.size(0)));
      };
      launch(Matmul{part(out), part(a), part(b), bias, accumulate});
    }
    return;
  }
  const BlasOperand first(b);
  const BlasOperand second(a);
  const Tensor shift = aligned(bias);
  multiply({Matrix(first), Matrix(second), Matrix(BlasOperand(out)), static_cast<bool>(bias),
            numerics().tf32 && a.dtype() == DType::f32},
           {first.stack.raw(), second.stack.raw(), out.raw(), shift.raw()}, 1, out.raw(), accumulate ? 1 : 0);
}

void MatmulAdd::cuda() const {
  if (product.out.count() == 0) return;
  const BlasOperand first(product.b);
  const BlasOperand second(product.a);
  Matrix result{BlasOperand(product.out)};
  result.alignment = std::min(result.alignment, Matrix(BlasOperand(addend)).alignment);
  multiply({Matrix(first), Matrix(second), result, false, numerics().tf32 && product.a.dtype() == DType::f32},
           {first.stack.raw(), second.stack.raw(), product.out.raw(), nullptr}, alpha, addend.raw(), beta);
}

int64_t cublas_version() { return static_cast<int64_t>(cublasLtGetVersion()); }

void Fp8Matmul::cuda() const {
  const Tensor shift = aligned(bias);
  multiply({Matrix(BlasOperand(b.bytes.transpose(0, 1)), type_of(b.format)),
            Matrix(BlasOperand(a.bytes), type_of(a.format)), Matrix(BlasOperand(out)),
            static_cast<bool>(bias), false},
           {b.bytes.raw(), a.bytes.raw(), out.raw(), shift.raw(), b.unit.raw(), a.unit.raw()}, 1, out.raw(),
           accumulate ? 1 : 0);
}

}  // namespace heed
