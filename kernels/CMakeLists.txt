if(NOT HEED_TRAINER)
  file(GLOB_RECURSE trainer_kernels RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cpp *.cu)
  list(FILTER trainer_kernels EXCLUDE REGEX "^(attention/|map[.]|sum[.])")
endif()
heed_folder(kernels EXCLUDE ${trainer_kernels})
# Reductions marked `omp simd` may be reordered into lanes; no OpenMP runtime is linked.
target_compile_options(heed_kernels PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-O3;-fopenmp-simd;-fno-math-errno;-fno-trapping-math;-ffp-contract=fast>")
target_link_libraries(heed_kernels PUBLIC heed_core)
if("90a" IN_LIST HEED_CUDA_ARCHS)
  set_source_files_properties(attention/softmax/hopper.cu attention/lightning/plan.cpp fused/product.cu
    PROPERTIES COMPILE_DEFINITIONS HEED_HAS_HOPPER)
endif()
# Flushing numbers below 1e-38 saves these a third of the instructions of an activation or an exponential.
set_source_files_properties(fp8.cu fused/activation.cu fused/loss.cu PROPERTIES COMPILE_OPTIONS --ftz=true)

if(HEED_TRAINER)
  find_library(OPENBLAS_LIBRARY openblas REQUIRED)
  find_path(OPENBLAS_INCLUDE_DIR cblas.h PATH_SUFFIXES openblas REQUIRED)
  target_include_directories(heed_kernels SYSTEM PRIVATE ${OPENBLAS_INCLUDE_DIR})
  target_link_libraries(heed_kernels PRIVATE ${OPENBLAS_LIBRARY})
  if(HEED_HAS_CUDA)
    target_link_libraries(heed_kernels PRIVATE CUDA::cublasLt)
  endif()
endif()
include(${PROJECT_SOURCE_DIR}/cmake/cudnn.cmake)
