#!/bin/sh
# Usage: deps.sh [--promtool PATH] PACKAGE...
set -eu

promtool=
if [ "$1" = --promtool ]; then
    promtool=$2
    shift 2
fi

if ! command -v apt-get >/dev/null; then
    echo "make deps needs Debian's apt-get. Install your system's equivalents of: $*" >&2
    exit 1
fi

apt_as_root() {
    set -- env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300 "$@"
    [ "$(id -u)" = 0 ] || set -- sudo "$@"
    "$@"
}

missing=
for package; do
    dpkg-query --show --showformat '${db:Status-Status}\n' "$package" 2>/dev/null |
        grep -qx installed || missing="$missing $package"
done

if [ -n "$missing" ]; then
    echo "Installing$missing"
    apt_as_root update
    # shellcheck disable=SC2086
    apt_as_root install -y --no-install-recommends $missing
fi

[ -n "$promtool" ] || exit 0

# The tests unpack a kernel and promtool from packages, so they need the lists of packages.
apt-cache policy dpkg | grep -q Packages || apt_as_root update

# Installing the package would also start a Prometheus server.
if [ ! -x "$promtool" ]; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    cd "$work"
    apt-get -qq -o APT::Sandbox::User=root download prometheus
    dpkg-deb --fsys-tarfile ./*.deb | tar -x ./usr/bin/promtool
    install -D usr/bin/promtool "$promtool"
fi
