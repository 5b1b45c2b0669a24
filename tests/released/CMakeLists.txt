# Built by tests/install_test.sh, against an installed heed.
cmake_minimum_required(VERSION 3.25)
project(released LANGUAGES CXX)

find_package(heed 0.1 REQUIRED)
add_executable(released released.cpp)
target_link_libraries(released PRIVATE heed::train)
