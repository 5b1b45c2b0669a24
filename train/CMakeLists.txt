find_package(yaml-cpp REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(CLI11 REQUIRED)
# yaml-cpp's target gained its namespace in 0.8.
if(NOT TARGET yaml-cpp::yaml-cpp)
  add_library(yaml-cpp::yaml-cpp ALIAS yaml-cpp)
endif()

add_library(heed_train STATIC)
heed_expose(heed_train train)
target_link_libraries(heed_train PUBLIC heed_layers heed_data fmt::fmt nlohmann_json::nlohmann_json
                                 PRIVATE yaml-cpp::yaml-cpp CLI11::CLI11 ${CMAKE_DL_LIBS})

# Each folder sees the headers of those before it, and no others.
set(before heed_layers heed_data fmt::fmt yaml-cpp::yaml-cpp CLI11::CLI11)
foreach(folder config ranks optimizers step tasks run report loop commands)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  add_library(heed_${folder} OBJECT ${sources})
  heed_unity(heed_${folder} APART optimizers tasks)
  heed_expose(heed_${folder} train/${folder})
  target_link_libraries(heed_${folder} PUBLIC ${before})
  if(folder STREQUAL config)
    target_precompile_headers(heed_config PRIVATE ${HEED_COMMON_HEADERS} <fmt/format.h> <nlohmann/json.hpp>)
  else()
    target_precompile_headers(heed_${folder} REUSE_FROM heed_config)
  endif()
  target_sources(heed_train PRIVATE $<TARGET_OBJECTS:heed_${folder}>)
  set(before heed_${folder})
endforeach()
# The tests link a double in its place.
set_source_files_properties(ranks/nccl.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
heed_builtins(heed_optimizers OptimizerKind train/optimizers/optimizer.h optimizers FIRST optimizers/adamw.cpp)
heed_builtins(heed_tasks TaskKind train/tasks/task.h tasks FIRST tasks/language/language.cpp tasks/forecast/forecast.cpp)

set(cuda_build "not in this build")
if(HEED_HAS_CUDA)
  list(JOIN HEED_CUDA_ARCHS ", sm_" archs)
  set(cuda_build "${CUDAToolkit_VERSION}, for sm_${archs}")
endif()
set_property(SOURCE commands/program.cpp PROPERTY COMPILE_DEFINITIONS
  HEED_VERSION="${PROJECT_VERSION}" HEED_CUDA_BUILD="${cuda_build}"
  HEED_BUILD="${CMAKE_BUILD_TYPE}, ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}, ${CMAKE_SYSTEM_PROCESSOR}")

option(HEED_NCCL "Train on several GPUs if NCCL is installed" ON)
if(HEED_HAS_CUDA AND HEED_NCCL)
  heed_find_nvidia(NCCL nccl.h libnccl.so.2)
  if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
    message(STATUS "heed: building with ${NCCL_LIBRARY}")
    target_include_directories(heed_ranks SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
    set_source_files_properties(ranks/nccl.cpp PROPERTIES COMPILE_DEFINITIONS HEED_NCCL_LIBRARY="${NCCL_LIBRARY}")
  else()
    message(STATUS "heed: building for one GPU a run: NCCL was not found; set NCCL_ROOT to its folder")
  endif()
endif()

add_executable(train main.cpp)
target_link_libraries(train PRIVATE heed_train)
# train names the converter that lies beside it.
configure_file(../tools/convert.py ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/heed-convert COPYONLY)
