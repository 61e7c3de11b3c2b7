#!/bin/sh
# Installs the system packages that the tests need, if any is missing.
set -eu
missing=""
for tool in gcc clang oclgrind chromium; do
    command -v "$tool" >/dev/null || missing="$missing $tool"
done
"$1" -m minitensor CL >/dev/null || missing="$missing pocl-opencl-icd"
[ -n "$missing" ] || exit 0
if ! command -v apt-get >/dev/null; then
    echo "The tests need these, by Debian's names:$missing" >&2
    exit 1
fi
as_root=""
[ "$(id -u)" = 0 ] || as_root=sudo
echo "Installing$missing"
$as_root apt-get update -qq
# shellcheck disable=SC2086
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $missing >/dev/null
