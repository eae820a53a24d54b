#!/usr/bin/env bash
# make_venv.sh DIRECTORY REQUIREMENTS [--editable]
#
# Brings a virtual environment up to date, and returns at once if it is. One that was moved, or
# whose Python is gone, is made again. --editable also installs this package, without building it.
set -euo pipefail

venv=$(pwd -P)/$1
requirements=$2
editable=${3:-}
stamp=$venv/installed.sum

missing() {
  echo "error: $1" >&2
  exit 1
}

# The scripts of a virtual environment name their interpreter by its absolute path.
is_usable() {
  grep -qsF "$venv/bin/python" "$venv/bin/pip" && "$venv/bin/python" -c 'import pip' 2>/dev/null
}

check_python() {
  "$1" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null ||
    missing "Python 3.10 or later is missing (tried '$1'): install it, or set PYTHON"
  local include
  include=$("$1" -c 'import sysconfig; print(sysconfig.get_path("include"))')
  [[ -f $include/Python.h ]] ||
    missing "Python's headers are missing from $include (on Debian: apt-get install python3-dev)"
}

check_compiler() {
  local program='#include <span>
    template <class T> concept Sized = requires(T t) { t.size(); };
    static_assert(Sized<std::span<int>>);'
  # shellcheck disable=SC2086  # CXX may hold arguments
  ${CXX:-c++} -std=c++20 -fsyntax-only -x c++ - <<<"$program" 2>/dev/null ||
    missing "a C++20 compiler is missing (tried '${CXX:-c++}'): install g++, or set CXX"
  # shellcheck disable=SC2086
  ${CXX:-c++} -E -x c++ - <<<'#include <openssl/core.h>' &>/dev/null ||
    missing "OpenSSL 3's headers are missing (on Debian: apt-get install libssl-dev)"
}

create() {
  "$1" -c 'import ensurepip, venv' 2>/dev/null ||
    missing "Python's venv module is missing (on Debian: apt-get install python3-venv)"
  # PATH may lead into the environment that is about to be cleared.
  local base
  base=$("$1" -c 'import os, sys; print(os.path.realpath(sys.executable))')
  echo "Making $venv"
  "$base" -m venv --clear "$venv"
}

wanted=$(cat "$requirements" ${editable:+pyproject.toml} | cksum)
if is_usable; then
  [[ -f $stamp && $(<"$stamp") == "$wanted" ]] && exit
  check_python "$venv/bin/python"
  check_compiler
else
  check_python "${PYTHON:-python3}"
  check_compiler
  create "${PYTHON:-python3}"
fi

echo "Installing $requirements, which includes torch and can take a few minutes"
rm -f "$stamp"
"$venv/bin/python" -m pip install --quiet --requirement "$requirements"
if [[ $editable ]]; then
  # Only the metadata, the `monarch` command and a path to python/. CMake builds the rest there.
  SKBUILD_WHEEL_CMAKE=false SKBUILD_EDITABLE_MODE=inplace \
    "$venv/bin/python" -m pip install --quiet --no-build-isolation --no-deps --editable .
fi
echo "$wanted" >"$stamp"
