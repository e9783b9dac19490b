# shellcheck shell=bash
# What the CI scripts share. Sourcing it makes errors fatal and moves to the repository's root.
set -euo pipefail
shopt -s inherit_errexit
cd "$(dirname "${BASH_SOURCE[0]}")/.."

tools=$(realpath -m "${WEFT_CI_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/weft-ci}")
readonly tools

note() { echo ".ci/${0##*/}: $*" >&2; }

fail() {
  note "$@"
  exit 1
}

# Steps run side by side, so one installs at a time. The turn ends with the subshell that takes it.
take_turn() {
  mkdir -p "$tools"
  exec 8>"$tools/$1.lock"
  flock 8
}

# Prints the folder that holds a conda-forge package, given as name=version.
conda_package() (
  local prefix=$tools/${1/=/-}
  [[ -e $prefix/.installed ]] || take_turn conda
  if [[ ! -e $prefix/.installed ]]; then
    command -v micromamba >/dev/null ||
      fail "micromamba is needed to install $1 from conda-forge: install it and put it on PATH"
    rm -rf "$prefix"
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$1" >&2 ||
      fail "cannot install $1"
    touch "$prefix/.installed"
  fi
  echo "$prefix"
)

# Prints the folder that holds a PyPI package, given as name==version.
python_package() {
  local prefix=$tools/${1/==/-}
  if [[ ! -e $prefix/.installed ]]; then
    python3 -m pip --version >/dev/null 2>&1 || debian_packages python3-pip >&2
    python3 -m pip install --quiet --no-compile --no-warn-conflicts --root-user-action ignore --only-binary :all: --upgrade --target "$prefix" "$1" >&2
    touch "$prefix/.installed"
  fi
  echo "$prefix"
}

debian_packages() (
  ((EUID == 0)) || fail "packages are missing: on Debian, as root, apt-get install $*"
  take_turn apt
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@"
)

# Lists the files that match, committed or not, each followed by a NUL.
sources() { git ls-files -z --cached --others --exclude-standard -- "$@"; }

# Takes build flags and packages, and compiles those and their tests into Go's cache. Go compiles the same C++ again
# for the race detector and for tests inside a package, which ccache spares. Running tests never see ccache.
compile_tests() {
  local prefix
  prefix=$(conda_package ccache=4.14)
  mkdir -p "$prefix/compilers"
  ln -sf ../bin/ccache "$prefix/compilers/$(basename "$(go env CXX)")"
  # Go gives each build its own seed and temporary folder, so only the preprocessed source can match.
  PATH=$prefix/compilers:$PATH CCACHE_DIR=$tools/objects CCACHE_MAXSIZE=500M CCACHE_NODIRECT=1 CCACHE_NOHASHDIR=1 \
    CCACHE_SLOPPINESS=random_seed go list -export -test "$@" >/dev/null
}

# Runs a command as someone with no CUDA software would.
without_nvrtc() {
  env -u WEFT_NVRTC_LIB -u WEFT_TEST_NVRTC_LIBS -u WEFT_REQUIRE -u CUDA_HOME -u CUDA_PATH -u CONDA_PREFIX "$@"
}
