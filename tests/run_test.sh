#!/usr/bin/env bash
# Tries ./run on a stand-in project, whose `train` is a script, with stand-ins for the system's tools.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
project="$scratch/my project"
mkdir -p "$project" "$scratch/bin"
cp "$(dirname "$0")/../run" "$project"
cd "$scratch"
command -v make >/dev/null || export CMAKE_GENERATOR=Ninja

tool() { printf '#!/bin/bash\n%s\n' "$2" >"$1" && chmod +x "$1"; }
expect() { [[ $2 == "$3" ]] || { echo "$1: got '$2', expected '$3'" && exit 1; }; }
cached() { sed -n "s/^$1:.*=//p" "$project/build/CMakeCache.txt"; }
archs() { cached HEED_CUDA_ARCHS; }

# shellcheck disable=SC2016
tool "$project/train" 'echo "$$ $PWD $# $*"; exit 3'
tool bin/apt-get true
tool bin/python3 true
tool bin/nvcc 'echo compute_80 compute_86 compute_90'
tool bin/nvidia-smi 'printf "9.0\n9.0\n"'
mkdir -p include/{yaml-cpp,fmt,nlohmann,CLI}
touch include/{openblas_config.h,zlib.h,zstd.h,pcre2.h,utf8proc.h,jpeglib.h,png.h,yaml-cpp/yaml.h,fmt/format.h,nlohmann/json.hpp,CLI/CLI.hpp}
export PATH=$scratch/bin:$PATH CUDA_HOME=$scratch CPATH=$scratch/include HEED_CMAKE_ARGS=
cat >"$project/CMakeLists.txt" <<'END'
cmake_minimum_required(VERSION 3.25)
project(stand_in NONE)
set(HEED_CUDA_ARCHS all CACHE STRING "")
message(STATUS "heed: for ${HEED_CUDA_ARCHS}")
add_custom_command(OUTPUT linked DEPENDS ${PROJECT_SOURCE_DIR}/train COMMENT "Linking train" VERBATIM
  COMMAND ${CMAKE_COMMAND} -E copy ${PROJECT_SOURCE_DIR}/train bin/train
  COMMAND ${CMAKE_COMMAND} -E touch linked)
add_custom_target(train DEPENDS linked)
END

mkdir bare
for name in bash dirname env flock grep mkdir nproc readlink sed tr; do ln -s "$(command -v "$name")" bare; done
PATH=$scratch/bare "$project/run" 2>err || true
expect "a bare machine" "$(grep -o 'cmake.*ninja-build' err)" "cmake make ninja-build"

"$project/run" 'a b' c >out 2>err &
status=0 && wait $! || status=$?
expect "the program replaces the script" "$(<out) $status" "$! $scratch 2 a b c 3"
expect "the first build" "$(<err)" $'heed: for 90a\nheed: compiling, which takes some minutes the first time'

"$project/run" >out 2>err || true
expect "nothing to do" "$(<err)" ""

tool bin/nvidia-smi 'echo 8.6'
"$project/run" &>err || true
expect "a second kind of GPU" "$(archs)" "86;90a"

tool bin/nvidia-smi 'echo 12.0'
mv "$project" moved && project=$scratch/moved
"$project/run" &>err || true
expect "a moved checkout, and a GPU newer than nvcc" "$(archs)" all

rm -r "$project/build"
tool bin/nvidia-smi 'echo 9.0'
"$project/run" &>err || true
tool bin/nvidia-smi 'echo 12.0'
"$project/run" &>err || true
expect "a narrowed build meets a GPU newer than nvcc" "$(archs)" "80;90a"

if [[ -e /dev/nvidiactl ]] || command -v sbatch >/dev/null; then
  echo "skipped: the builds for a machine without a GPU"
else
  for reason in gpu sbatch wish; do
    rm -rf "$project/build" bin/sbatch
    tool bin/nvidia-smi 'echo "No devices were found"; exit 6'
    "$project/run" &>err || true
    expect "no GPU in sight" "$(cached HEED_CUDA) $(grep -c HEED_CUDA=ON err)" "OFF 1"
    case $reason in
      gpu) tool bin/nvidia-smi 'echo 8.6' && wanted="ON 86" ;;
      sbatch) tool bin/sbatch true && wanted="ON all" ;;
      wish) HEED_CMAKE_ARGS=-DHEED_CUDA=ON "$project/run" &>err || wanted="ON all" ;;
    esac
    "$project/run" &>err || true
    expect "CUDA is added for a $reason" "$(cached HEED_CUDA) $(archs)" "$wanted"
  done
fi

rm -r "$project/build" && cmake -S "$project" -B "$project/build" -DHEED_CUDA_ARCHS=80 >out
tool bin/nvidia-smi 'echo 8.6'
tool "$project/train" 'echo changed'
expect "a build made by hand" "$("$project/run" 2>err) $(archs)" "changed 80"

rm "$project/train"
status=0 && "$project/run" >out 2>err || status=$?
expect "a failed build runs nothing" "$status $(<out) $(grep -c 'the build failed' err)" "1  1"
