name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # torch without CUDA's libraries

jobs:
  check:
    name: ${{ matrix.command }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        command:
          - .ci/run
          - make lint-deploy
          - make test-cluster ISOLATE=
          - make test-image TARGET=cpu
          - make test-image TARGET=cuda
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
          cache: pip
      - uses: actions/cache@v6
        with:
          path: ~/.cache/huggingface
          key: models-${{ matrix.command }}-${{ hashFiles('tests/support/server_process.py') }}
      - name: Free disk space for CUDA's libraries
        if: endsWith(matrix.command, 'cuda')
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install actionlint
        if: endsWith(matrix.command, 'lint-deploy')
        run: GOBIN="$HOME/.local/bin" go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
      - run: ${{ matrix.command }}
