include(GoogleTest)

add_test(NAME run_script COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run_test.sh)
add_test(NAME gpu_archs COMMAND ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_SOURCE_DIR}/gpu_archs_test.cmake)

# One test program a folder, which sees the same libraries as the code that it tests.
function(heed_tests name optimisation)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${name}/*.cpp)
  add_executable(${name}_tests ${sources})
  target_include_directories(${name}_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_compile_options(${name}_tests PRIVATE ${optimisation})
  target_precompile_headers(${name}_tests PRIVATE ${HEED_COMMON_HEADERS} <random> <gtest/gtest.h> ${ARGN})
  target_link_libraries(${name}_tests PRIVATE heed_${name} GTest::gtest_main)
  gtest_discover_tests(${name}_tests DISCOVERY_MODE PRE_TEST WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()

# Only the kernels' oracles win back the time that optimising them takes.
heed_tests(core -O0)
heed_tests(kernels -O1)
heed_tests(layers -O0)
heed_tests(data -O0)
heed_tests(train -O0 <nlohmann/json.hpp>)

set_property(DIRECTORY APPEND PROPERTY TEST_INCLUDE_FILES ${CMAKE_CURRENT_SOURCE_DIR}/gpu_tests.cmake)

if(TARGET heed)
  add_test(NAME python COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/python/run.sh WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set_tests_properties(python PROPERTIES SKIP_RETURN_CODE 77
                       ENVIRONMENT "HEED_LIBRARY=$<TARGET_FILE:heed>;HEED_TRAIN=$<TARGET_FILE:train>")
endif()

# tests/install_test.sh builds this against an installed heed. As a target here it serves the linters.
add_library(released OBJECT EXCLUDE_FROM_ALL released/released.cpp)
target_include_directories(released PRIVATE ${PROJECT_SOURCE_DIR}/compat)
target_link_libraries(released PRIVATE heed_train)

add_executable(train_double double/train.cpp)
target_include_directories(train_double PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(train_double PRIVATE heed_train)
add_dependencies(train_tests train train_double train-lion)  # some of its tests run the programs

# The tests of the image readers write their own files.
find_package(JPEG REQUIRED)
find_package(PNG REQUIRED)
target_link_libraries(data_tests PRIVATE JPEG::JPEG PNG::PNG)
