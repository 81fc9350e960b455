#!/usr/bin/env bash
# Cross-compiles the portable kernels for aarch64, and runs their tests under qemu-user.
# For root on Debian 12, with debootstrap, g++-aarch64-linux-gnu and qemu-user. Usage: aarch64.sh FOLDER
set -euo pipefail
work=$(realpath -m "$1") root=$(realpath -m "$1/root") packages=$(realpath -m "$1/packages")
cd "$(dirname "$0")/.."
# PyPI's last torch for Arm without CUDA. The kernels need only its DLPack table.
TORCH=${TORCH:-torch==2.10.0}

if [ ! -d "$packages" ]; then
  debootstrap --arch=arm64 --variant=minbase --foreign \
    --include=python3,libpython3-dev,libgomp1,libstdc++6 bookworm "$root" ${MIRROR:+"$MIRROR"}
  for deb in "$root"/var/cache/apt/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$deb" | tar -x --keep-directory-symlink -C "$root"
  done
  install=(python3 -m pip install --quiet --target "$packages" --python-version 3.11
    --only-binary :all: --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64)
  "${install[@]}" hypothesis jinja2 nanobind networkx pytest sympy transformers
  "${install[@]}" --no-deps "$TORCH"  # pip would choose its dependencies for this CPU: CUDA
fi

nanobind=$packages/nanobind
aarch64-linux-gnu-g++ -std=c++20 -O3 -shared -fPIC -fopenmp -fvisibility=hidden \
  -fno-strict-aliasing -ffp-contract=off -fno-math-errno -Wall \
  -DCORELM_MODULE=_kernels_portable -DCORELM_ISA_HEADER='"isa/portable.h"' \
  -I"$nanobind/include" -I"$nanobind/ext/robin_map/include" \
  -I"$root/usr/include/python3.11" -idirafter "$root/usr/include" \
  -Iops/csrc ops/csrc/*.cpp ops/csrc/*/*.cpp "$nanobind/src/nb_combined.cpp" -o "$work/_kernels_portable.so"

# That torch fails on a Cortex-A72. It cannot list the CPU's features, and we need none.
PYTHONPATH=src:$packages qemu-aarch64 -cpu neoverse-n1 -L "$root" "$root/usr/bin/python3.11" -c '
import sys, pytest, torch
vars(torch.cpu).setdefault("get_capabilities", dict)
sys.exit(pytest.main(["tests/ops", "--noconftest", "-k", "portable", *sys.argv[1:]]))
' --kernels "$work" "${@:2}"
