# Gives heed_kernels cuDNN's attention. The frontend's headers are fetched with pip unless they are installed.
option(HEED_CUDNN "Use cuDNN's attention if cuDNN is installed" ON)
if(NOT HEED_HAS_CUDA OR NOT HEED_CUDNN)
  return()
endif()
set(frontend_package nvidia-cudnn-frontend==1.18.0)

heed_find_nvidia(CUDNN cudnn_graph.h libcudnn.so.9)
if(NOT CUDNN_INCLUDE_DIR OR NOT CUDNN_LIBRARY)
  message(STATUS "heed: building without cuDNN: version 9 was not found; set CUDNN_ROOT to its folder")
  return()
endif()

set(fetched ${PROJECT_BINARY_DIR}/cudnn_frontend)
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ${fetched} ${prefixes} PATH_SUFFIXES include)
if(NOT CUDNN_FRONTEND_INCLUDE_DIR AND Python3_FOUND)
  # Every wheel has the same headers, so one is named that exists whatever this Python and platform are.
  # During `pip install`, these two variables hide the environment's packages, pip among them.
  execute_process(
    COMMAND ${CMAKE_COMMAND} -E env --unset=PYTHONPATH --unset=PYTHONNOUSERSITE
      ${Python3_EXECUTABLE} -m pip install --quiet --no-deps --no-compile --only-binary=:all: --retries 1
      --python-version 3.12 --platform manylinux_2_28_x86_64 --target ${fetched} ${frontend_package}
    TIMEOUT 120 OUTPUT_QUIET ERROR_QUIET)
  find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ${fetched}/include)
endif()
if(NOT CUDNN_FRONTEND_INCLUDE_DIR)
  message(STATUS "heed: building without cuDNN: pip could not fetch ${frontend_package}; "
    "set CUDNN_FRONTEND_INCLUDE_DIR to the folder of its cudnn_frontend.h")
  return()
endif()

message(STATUS "heed: building with ${CUDNN_LIBRARY}")
target_include_directories(heed_kernels SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR} ${CUDNN_FRONTEND_INCLUDE_DIR})
target_link_libraries(heed_kernels PRIVATE ${CMAKE_DL_LIBS})
# The frontend is large, and builds each plan only once, so it is not worth optimising.
set_source_files_properties(attention/softmax/cudnn.cpp gpu/cudnn.cpp PROPERTIES
  COMPILE_DEFINITIONS HEED_CUDNN_LIBRARY="${CUDNN_LIBRARY}" COMPILE_OPTIONS "-O1;-fvisibility=hidden")
