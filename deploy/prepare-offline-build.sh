#!/usr/bin/env bash
# Prepares a build of the Dockerfile on a Debian machine with no container engine and no image registry.
# Needs root and micromamba.
# Creates a substitute base image in buildah's store, and downloads the target's wheels to WORK_DIRECTORY/wheels.
# Usage: prepare-offline-build.sh cpu|cuda WORK_DIRECTORY
set -euo pipefail
target=$1 work_directory=$2
pins=$(dirname "$0")/requirements
python_version=$(<"$(dirname "$0")/../.python-version")
image=localhost/clearhead-stand-in:$python_version

if ! command -v buildah >/dev/null || ! command -v debootstrap >/dev/null; then
    apt-get update -qq
    apt-get install -y -qq buildah debootstrap
fi

python3 -m pip download --quiet --no-deps --python-version "$python_version" --dest "$work_directory/wheels" \
    -r "$pins/$target.txt" -r "$pins/common.txt" -r "$pins/build.txt"

if ! buildah inspect --type image "$image" >/dev/null 2>&1; then
    container=$(buildah from scratch)
    trap 'buildah rm "$container" >/dev/null' EXIT
    root=$(buildah mount "$container")
    debootstrap --variant=minbase --include=ca-certificates trixie "$root" >/dev/null
    # Debian's own Python is too old. Like the real base image, this has Python's headers but no compiler.
    micromamba create --quiet --yes --channel conda-forge --prefix "$root/opt/python" --relocate-prefix /opt/python \
        "python=$python_version"
    rm -r "$root"/var/cache/apt/archives/*.deb "$root"/var/lib/apt/lists/*
    # Copy this machine's CA certificates, so that downloads work behind a proxy.
    certificates=/etc/ssl/certs/ca-certificates.crt
    cp $certificates "$root$certificates"
    buildah config --env PATH=/opt/python/bin:/usr/sbin:/usr/bin:/sbin:/bin --env SSL_CERT_FILE=$certificates \
        --env PIP_NO_INDEX=1 --env PIP_FIND_LINKS=/wheels "$container"
    for setting in "${!HF_HUB_@}"; do
        buildah config --env "$setting=${!setting}" "$container"
    done
    buildah commit --quiet --format docker "$container" "$image"
fi
