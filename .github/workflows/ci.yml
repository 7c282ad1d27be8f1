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
    runs-on: ubuntu-22.04
    strategy:
      fail-fast: false
      matrix:
        target: [lint, docs, test, compat, test-cuda, sanitize, install-check, test-horovod, test-gluoncv, onnx-models, matrix]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # compat reads the releases from the history
      - uses: actions/setup-python@v5
        with:
          # The last one is the default.
          python-version: |
            3.9
            3.10
            3.12
            3.13
            3.14
            3.11
      - run: make ${{ matrix.target }}

  numpy-2:
    runs-on: ubuntu-22.04
    strategy:
      fail-fast: false
      matrix:
        python: ["3.13", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: make demo test

  wheels:
    if: startsWith(github.ref, 'refs/tags/')
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make dist wheels
      - uses: actions/upload-artifact@v4
        with:
          name: distributions
          path: |
            dist/*.tar.gz
            wheelhouse/*.whl
