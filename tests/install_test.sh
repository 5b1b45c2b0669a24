#!/usr/bin/env bash
# install_test.sh [BUILD]   installs a finished build, moves it, and builds and runs examples/cosine against it
# With HEED_TEST_PACKAGES=1 it also makes the tarball and the .deb, and runs the program in each.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
build=$(cd "${1:-$root/build}" && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
command -v make >/dev/null || export CMAKE_GENERATOR=Ninja
fail() { echo "$*" >&2 && exit 1; }
quietly() { "$@" >log 2>&1 || { cat log >&2 && fail "failed: $*"; }; }

quietly cmake --install "$build" --prefix "$scratch/first"
mv first "moved prefix"
prefix="$scratch/moved prefix"
"$prefix/bin/train" --version
if grep -rF "$root/" "$prefix"/lib*/{,*/}cmake 2>/dev/null | grep .; then fail "the package names the source tree"; fi

cp -r "$prefix/share/doc/heed/examples/cosine" .
quietly cmake -S cosine -B cosine/build -DCMAKE_PREFIX_PATH="$prefix"
quietly cmake --build cosine/build
quietly cosine/build/train-cosine compare cosine/cosine.yaml model.attention=cosine,flash run.dir=both
grep -qa log_sharpness both/attention_cosine/best/model.safetensors || fail "the example's layer was not trained"
# Guessing among 256 bytes has a loss of 5.5.
cosine/build/train-cosine eval both/attention_cosine | grep '"loss": [0-3]\.' || fail "the example did not learn"

if [[ ${HEED_TEST_PACKAGES-} ]]; then
  quietly cpack --config "$build/CPackConfig.cmake" -B packages
  tar -xzf packages/*.tar.gz
  dpkg-deb -x packages/*.deb deb
  dpkg-deb -f packages/*.deb Depends | grep libopenblas || fail "the .deb does not name its libraries"
  for program in heed-*/bin/train deb/usr/bin/train; do quietly "$program" eval both/attention_flash; done
fi
echo "heed installs, and the example trains"
