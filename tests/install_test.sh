#!/usr/bin/env bash
# install_test.sh [BUILD]   installs a finished build, moves it, and builds and runs the examples against it
# With HEED_TEST_PACKAGES=1 it also makes the tarball and the .deb, and trains a model with each.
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
[[ -x $prefix/bin/heed-convert ]] || fail "heed-convert was not installed"
if grep -rF "$root/" "$prefix"/lib*/{,*/}cmake 2>/dev/null | grep .; then fail "the package names the source tree"; fi

for internal in train/step/engine.h train/run/folder.h data/table/table.h kernels/attention/softmax/hopper.cuh; do
  [[ -f $root/$internal && ! -e $prefix/include/heed/$internal ]] || fail "$internal is gone, or was installed"
done

cp -r "$prefix"/share/doc/heed/examples/* "$root/tests/released" .
for name in cosine gated lion median released; do
  quietly cmake -S $name -B $name/build -DCMAKE_PREFIX_PATH="$prefix"
  quietly cmake --build $name/build
done
released/build/released >/dev/null || fail "a program that was written for heed 0.1 fails"

# try NAME KEY VALUE OTHER TYPO: the example's own key works in check, compare, a resume and a message.
try() {
  local train=$1/build/train-$1 config=$1/$1.yaml key=$2
  $train check "$config" "$key=$3" | grep "\"${key##*.}\": $3" >/dev/null || fail "$1: check does not show $key"
  quietly "$train" compare "$config" "$key=$3,$4" "run.dir=$1/both" run.deterministic=true
  local first=$1/both/${key##*.}_$3 second=$1/both/${key##*.}_$4
  if cmp -s {"$first","$second"}/last/model.safetensors; then fail "$1: $key changes nothing"; fi
  local run=("$train" "$config" "$key=$3" "run.dir=$1/resumed" run.deterministic=true)
  quietly "${run[@]}" --stop-after 30
  ("${run[@]}" "$key=$4" 2>&1 || true) | grep "holds another run" >/dev/null || fail "$1: resumes with another $key"
  quietly "${run[@]}"
  grep -q "Resuming after step 30" log || fail "$1: did not resume"
  for file in model optimizer; do
    cmp {"$first","$1/resumed"}/last/$file.safetensors || fail "$1: the resumed run differs"
  done
  ($train check "$config" "$5=$3" 2>&1 || true) | grep -F "did you mean $key?" || fail "$1: no suggestion for $5"
  $train eval "$first" >"$1/metrics.json"
}
try gated model.attention.gate_shift 1 0 model.attention.gate_shfit
try lion optimizer.momentum 0.98 0.5 optimizer.momentun
try median data.numbers 9 5 data.number
grep -qa 'attention.gate.weight' gated/resumed/last/model.safetensors || fail "the gate was not saved"
grep -qa 'mean.tokens' lion/resumed/last/optimizer.safetensors || fail "Lion's state was not saved"
for name in gated lion; do grep '"loss": [0-3]\.' $name/metrics.json || fail "$name did not learn"; done
# Always answering 0 has an error of 0.25, and answering the mean one of 0.13.
grep '"mae": 0\.0' median/metrics.json || fail "median did not learn"
quietly lion/build/train-lion compare lion/lion.yaml optimizer.name=lion,adamw train.steps=5 run.dir=optimizers

quietly cosine/build/train-cosine compare cosine/cosine.yaml model.attention=cosine,flash run.dir=both
grep -qa log_sharpness both/attention_cosine/best/model.safetensors || fail "the example's layer was not trained"
# Guessing among 256 bytes has a loss of 5.5.
cosine/build/train-cosine eval both/attention_cosine | grep '"loss": [0-3]\.' || fail "the example did not learn"

if [[ ${HEED_TEST_PACKAGES-} ]]; then
  quietly cpack --config "$build/CPackConfig.cmake" -B packages
  tar -xzf packages/*.tar.gz
  dpkg-deb -x packages/*.deb deb
  dpkg-deb -f packages/*.deb Depends | grep libopenblas || fail "the .deb does not name its libraries"
  for package in heed-*/ deb/usr/; do
    quietly "${package}bin/train" "${package}share/doc/heed/configs/study.yaml" data.path=cosine/cosine.cpp \
      train.steps=20 run.dir=packaged --overwrite
    quietly "${package}bin/train" predict packaged "#include"
  done
fi
echo "heed installs, and the examples train"
