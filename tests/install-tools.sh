#!/usr/bin/env bash
# Installs Chromium and curl for tests/service/test_explorer.py. Run by `make test`.
set -euo pipefail

if command -v chromium >/dev/null && command -v curl >/dev/null; then
    exit
fi
if ! command -v apt-get >/dev/null; then
    echo "error: the explorer's tests need chromium and curl on PATH: install them with the system's package manager" >&2
    exit 1
fi
sudo=$([ "$(id -u)" = 0 ] || echo sudo)
$sudo apt-get update -qq
$sudo apt-get install -y -qq chromium curl >/dev/null
