name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    strategy:
      fail-fast: false
      matrix:
        target: [test, lint, test-models, test-peers, test-vllm, test-triton, test-variants]
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu # the small build of torch
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - if: matrix.target == 'test-variants'
        run: sudo apt-get update && sudo apt-get install -y qemu-user g++-aarch64-linux-gnu libsimde-dev
      - run: make ${{ matrix.target }}

  wheels:
    if: startsWith(github.ref, 'refs/tags/')
    needs: check
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.runner }}
          path: wheelhouse/*.whl
