#!/usr/bin/env bash
# run_with_torchft.sh torchft|torchtitan [PYTHON_ARGUMENT...]
#
# Runs Python in that pinned environment, which is made under build/ at first use and takes this
# package from the checkout. TorchFT listens on every interface and checks no credentials, so the
# program gets a network with only loopback. Whatever it leaves running ends with it.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd -P)
name=${1:?expected torchft or torchtitan}
shift
python=$root/build/$name/bin/python

(cd "$root" && scripts/make_venv.sh "build/$name" "examples/requirements-$name.txt" >&2)
packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
echo "$root/python" >"$packages/checkout.pth"

namespaces=(--net --uts --pid --mount-proc --kill-child)
((EUID == 0)) || namespaces+=(--map-root-user)
# TorchFT's servers tell each other the host's name. The shell stays, as process 1.
inside='PATH=$PATH:/usr/sbin:/sbin ip link set lo up && hostname localhost && "$@"; exit $?'
export no_proxy=localhost
exec setpriv --pdeathsig KILL unshare "${namespaces[@]}" sh -c "$inside" sh "$python" "$@"
