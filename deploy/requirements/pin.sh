#!/usr/bin/env bash
# Rewrites the images' pinned requirements from pyproject.toml. Needs uv.
# Arguments are passed to `uv pip compile`.
set -euo pipefail
cd "$(dirname "$0")/../.."

pins=deploy/requirements
header="# Written by $pins/pin.sh."
compile=(uv pip compile --python-version "$(<.python-version)" --python-platform x86_64-manylinux_2_28
    --no-annotate --no-header "$@")

all=$("${compile[@]}" pyproject.toml)
torch=$(sed -n 's/^torch==//p' <<<"$all")
cuda_libraries='^(cuda-|nvidia-|triton==)'

{ echo "$header"; grep -Ev "$cuda_libraries|^torch==" <<<"$all"; } >$pins/common.txt
{ echo "$header"; echo "torch==$torch+cpu"; } >$pins/cpu.txt
# With ==, the +cpu build would match too.
{ echo "$header"; echo "torch===$torch"; grep -E "$cuda_libraries" <<<"$all"; } >$pins/cuda.txt
{ echo "$header"; "${compile[@]}" - <<<hatchling; } >$pins/build.txt
