#!/bin/sh
# Usage: fetch_debian.sh FOLDER SUITE ARCHITECTURE PACKAGE...
# Unpacks Debian packages into FOLDER, from the mirror that this system uses, without installing
# them or changing apt's state. The architecture "source" gives upstream's unpatched source.
set -eu

folder=$1 suite=$2 architecture=$3
shift 3

# shellcheck disable=SC2016
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
if [ -z "$mirror" ]; then
    echo "apt knows no Debian mirror: run \`apt-get update\` on Debian" >&2
    exit 1
fi

mkdir -p "$(dirname "$folder")"
work=$(mktemp -d "$folder.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir -p lists/partial unpacked

apt_here() {
    apt-get -qq -o Dir::Etc::SourceList="$work/list" -o Dir::Etc::SourceParts=/dev/null \
        -o Dir::State::Lists="$work/lists" -o Dir::State::status=/dev/null -o Dir::Cache="$work" \
        -o Acquire::Languages=none -o Acquire::Retries=3 -o APT::Sandbox::User=root "$@"
}

trust=signed-by=/usr/share/keyrings/debian-archive-keyring.gpg
if [ "$architecture" = source ]; then
    echo "deb-src [$trust] $mirror $suite main" >list
    apt_here update
    apt_here source --download-only "$@"
    for archive in ./*.orig.tar.*z; do
        tar -x -f "$archive" -C unpacked --strip-components=1 --no-same-owner
    done
else
    echo "deb [$trust arch=$architecture] $mirror $suite main" >list
    set -- -o APT::Architecture="$architecture" -o APT::Architectures="$architecture" download "$@"
    apt_here update
    apt_here "$@"
    for archive in ./*.deb; do
        dpkg-deb --extract "$archive" unpacked
    done
fi
mv -T unpacked "$folder"
