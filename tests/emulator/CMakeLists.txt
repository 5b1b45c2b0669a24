file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(emulator SHARED EXCLUDE_FROM_ALL ${sources})
target_include_directories(emulator SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_include_directories(emulator PRIVATE ${PROJECT_SOURCE_DIR})
target_compile_definitions(emulator PRIVATE HEED_HAS_CUDA=1)
# A sum and a product must round apart, as PTX has them.
target_compile_options(emulator PRIVATE -march=native -fopenmp-simd -fno-math-errno -ffp-contract=off
                       -fno-trapping-math -fno-strict-aliasing)
