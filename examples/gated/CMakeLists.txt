# A project of its own: copy this folder anywhere, and name the prefix that heed was installed to.
#   cmake -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build
#   build/train-gated gated.yaml
cmake_minimum_required(VERSION 3.25)
project(gated LANGUAGES CXX)

find_package(heed 0.2 REQUIRED)
add_executable(train-gated gated.cpp)
target_link_libraries(train-gated PRIVATE heed::train)
