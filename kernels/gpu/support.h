// What depends on a card and on a library's version. heed cannot be run on most of these pairs, so each rule
// is a pure function that cites its source. `arch` is 120 for compute capability 12.0, and a version is as
// its library gives it: 130100 for cuBLAS 13.1.0, and 91801 for cuDNN 9.18.1.
#pragma once

#include <cstdint>
#include <string>

namespace heed {

// Why this pair cannot multiply 8-bit floats, or nothing. By the cuBLAS sections of the CUDA Toolkit's
// release notes, fp8 came to Ada in 12.1 Update 1, and Blackwell's kernels in 12.8.
inline std::string fp8_refusal(int arch, int64_t cublas) {
  if (arch < 89) return "fp8 needs sm_89 or later";
  if (arch == 89 && cublas < 120103) return "fp8 on sm_89 needs cuBLAS 12.1.3 or later";
  return arch >= 100 && cublas < 120800 ? "fp8 on Blackwell needs cuBLAS 12.8 or later" : "";
}

// Whether cuBLASLt's matmuls may run beside other kernels. On 10.x and 11.x they could be wrong beside one
// that uses tensor memory: see bug 5807900 in the release notes of CUDA 13.2, whose cuBLAS is 13.3.
inline bool matmuls_may_overlap(int arch, int64_t cublas) {
  return arch < 100 || arch >= 120 || cublas >= 130300;
}

// Why this cuDNN's attention is not to be used, or nothing. The faulty versions are those that NVIDIA's cuDNN
// frontend and its TransformerEngine turn down.
inline std::string cudnn_version_refusal(int arch, int64_t cudnn, bool needs_deterministic_backward) {
  if (cudnn < 90600) return "cuDNN is older than 9.6";
  if (cudnn == 91000 || cudnn == 91001) return "cuDNN 9.10.0 and 9.10.1 have known faults in attention";
  if (arch / 10 != 12) return "";
  if (cudnn < 91801) return "sm_12x needs cuDNN 9.18.1 or later";
  return needs_deterministic_backward ? "cuDNN has no deterministic backward on sm_12x" : "";
}

int64_t cublas_version();  // Only a build with CUDA defines it.

}  // namespace heed
