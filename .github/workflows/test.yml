name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    # The newest torch can change under us, which should be seen and not hold up a release.
    continue-on-error: ${{ matrix.torch == 'torch' }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.10", torch: "torch==2.4.0 numpy==1.26.4" }
          - { python: "3.12", torch: "torch==2.13.0" }
          - { python: "3.15", torch: "torch" }
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # A test runs the code in the last release's docs.
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Let h5py build where it has no wheel
        if: matrix.python == '3.15'
        run: sudo apt-get update && sudo apt-get install --yes libhdf5-dev
      - run: make test TORCH="${{ matrix.torch }}"

  # With no make, which Windows lacks. ruff and mypy have run on Linux.
  other-systems:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14"
      - run: python -m pip install torch==2.13.0 --editable ".[dev]"
      - run: python -m pytest
