// The functions of cuBLASLt that heed calls: a plain column-major matmul.
#include <cublasLt.h>

#include "tests/emulator/formats.h"
#include "tests/emulator/runtime.h"

using namespace heed::emulator;

namespace {

// Every descriptor is a table of its attributes, none of which has over 8 bytes.
using Attributes = std::map<int, uint64_t>;

template <class Handle>
Attributes& table(Handle handle) {
  return *reinterpret_cast<Attributes*>(handle);
}

template <class Handle>
cublasStatus_t create(Handle* handle, Attributes attributes = {}) {
  *handle = reinterpret_cast<Handle>(new Attributes(std::move(attributes)));
  return CUBLAS_STATUS_SUCCESS;
}

template <class Handle>
cublasStatus_t destroy(Handle handle) {
  delete &table(handle);
  return CUBLAS_STATUS_SUCCESS;
}

template <class Handle>
cublasStatus_t set(Handle handle, int attribute, const void* value, size_t bytes) {
  std::memcpy(&(table(handle)[attribute] = 0), value, bytes);
  return CUBLAS_STATUS_SUCCESS;
}

struct Matrix {
  uint64_t start, rows, columns, down = 1, across, spacing;
  Format format;

  Matrix(const void* data, Attributes layout, bool is_transposed)
      : start(reinterpret_cast<uint64_t>(data)),
        rows(layout[CUBLASLT_MATRIX_LAYOUT_ROWS]),
        columns(layout[CUBLASLT_MATRIX_LAYOUT_COLS]),
        across(layout[CUBLASLT_MATRIX_LAYOUT_LD]),
        spacing(layout[CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET]),
        format(std::map<uint64_t, Format>{{CUDA_R_32F, Format::f32},
                                          {CUDA_R_16F, Format::f16},
                                          {CUDA_R_16BF, Format::bf16},
                                          {CUDA_R_8F_E4M3, Format::e4m3},
                                          {CUDA_R_8F_E5M2, Format::e5m2}}
                   .at(layout[CUBLASLT_MATRIX_LAYOUT_TYPE])) {
    if (is_transposed) std::swap(rows, columns), std::swap(down, across);
  }

  size_t bytes() const { return bits_in(format) / 8; }
  char* place(uint64_t item, uint64_t i, uint64_t j) const {
    return global_memory(start + (item * spacing + i * down + j * across) * bytes(), bytes());
  }
  float operator()(uint64_t item, uint64_t i, uint64_t j) const {
    uint64_t bits = 0;
    std::memcpy(&bits, place(item, i, j), bytes());
    return widened(bits, format);
  }
};

void multiply(Attributes operation, const Matrix& a, const Matrix& b, const Matrix& c, const Matrix& out,
              uint64_t item, float alpha, float beta) {
  for (const int scale : {CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER}) {
    if (operation[scale] != 0) alpha *= *reinterpret_cast<float*>(operation[scale]);
  }
  Matrix bias = out;
  bias.start = operation[CUBLASLT_MATMUL_DESC_BIAS_POINTER];
  std::vector<float> left(a.rows * a.columns);
  for (size_t i = 0; i < left.size(); ++i) left[i] = a(item, i % a.rows, i / a.rows);
  for (uint64_t j = 0; j < out.columns; ++j) {
    std::vector<float> sums(a.rows);
    for (uint64_t k = 0; k < a.columns; ++k) {
      const float factor = b(item, k, j);
#pragma omp simd
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += left[k * a.rows + i] * factor;
    }
    for (uint64_t i = 0; i < out.rows; ++i) {
      const float rest = (beta != 0 ? beta * c(item, i, j) : 0) + (bias.start != 0 ? bias(0, i, 0) : 0);
      const uint64_t bits = narrowed(alpha * sums[i] + rest, out.format);
      std::memcpy(out.place(item, i, j), &bits, out.bytes());
    }
  }
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
size_t cublasLtGetVersion() { return CUBLAS_VERSION; }
const char* cublasLtGetStatusString(cublasStatus_t) { return cudaGetErrorString(cudaGetLastError()); }
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) { return create(handle); }

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* x, cublasComputeType_t, cudaDataType_t) {
  return create(x);
}
cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t* x) { return create(x); }
cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* x, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t leading) {
  return create(x, {{CUBLASLT_MATRIX_LAYOUT_TYPE, type},
                    {CUBLASLT_MATRIX_LAYOUT_ROWS, rows},
                    {CUBLASLT_MATRIX_LAYOUT_COLS, columns},
                    {CUBLASLT_MATRIX_LAYOUT_LD, leading}});
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t x) { return destroy(x); }
cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t x) { return destroy(x); }
cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t x) { return destroy(x); }

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t x, cublasLtMatmulDescAttributes_t name,
                                              const void* value, size_t bytes) {
  return set(x, name, value, bytes);
}
cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t x,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void* value, size_t bytes) {
  return set(x, name, value, bytes);
}
cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t x,
                                                cublasLtMatrixLayoutAttribute_t name, const void* value,
                                                size_t bytes) {
  return set(x, name, value, bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,
                                              cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, int,
                                              cublasLtMatmulHeuristicResult_t*, int* found) {
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t, cublasLtMatmulDesc_t description, const void* alpha,
                              const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                              cublasLtMatrixLayout_t b_layout, const void* beta, const void* c,
                              cublasLtMatrixLayout_t c_layout, void* out, cublasLtMatrixLayout_t out_layout,
                              const cublasLtMatmulAlgo_t*, void*, size_t, cudaStream_t stream) {
  Attributes& operation = table(description);
  const Matrix left(a, table(a_layout), operation[CUBLASLT_MATMUL_DESC_TRANSA] == CUBLAS_OP_T);
  const Matrix right(b, table(b_layout), operation[CUBLASLT_MATMUL_DESC_TRANSB] == CUBLAS_OP_T);
  const Matrix addend(c, table(c_layout), false);
  const Matrix result(out, table(out_layout), false);
  const uint64_t count = table(out_layout)[CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT];
  const float scale = *static_cast<const float*>(alpha), kept = *static_cast<const float*>(beta);
  const cudaError_t status = enqueue(stream, "cublasLtMatmul", [=] {
    for (uint64_t item = 0; item < count; ++item)
      multiply(operation, left, right, addend, result, item, scale, kept);
  });
  return status == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
