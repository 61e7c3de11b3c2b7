#!/bin/sh
# Installs the system packages that some tests need, if it runs as root on Debian or Ubuntu.
# Anywhere else it changes nothing, and those tests are skipped by name (see tools.py).
set -eu
missing=""
want() { command -v "$1" >/dev/null || missing="$missing ${2:-$1}"; }
want gcc
want clang
want oclgrind
command -v google-chrome >/dev/null || want chromium
want qemu-aarch64 qemu-user
[ "$(uname -m)" = aarch64 ] || want aarch64-linux-gnu-gcc "gcc-aarch64-linux-gnu libc6-dev-arm64-cross"
ls /etc/OpenCL/vendors/*.icd >/dev/null 2>&1 || missing="$missing pocl-opencl-icd"

if [ -z "$missing" ] || ! command -v apt-get >/dev/null; then
    exit 0
elif [ "$(id -u)" != 0 ]; then
    echo "Some tests will be skipped. To run them too: sudo apt-get install$missing"
    exit 0
fi
echo "Installing$missing"
# shellcheck disable=SC2086
apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $missing >/dev/null ||
    echo "That failed, so some tests will be skipped" >&2
