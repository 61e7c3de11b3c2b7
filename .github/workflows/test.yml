name: test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # so that a new release of a dependency shows in `test-newest`

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.11", target: test }
          - { os: ubuntu-24.04, python: "3.11", target: test-oldest }
          - { os: ubuntu-24.04, python: "3.12", target: test-examples }
          - { os: ubuntu-24.04, python: "3.13", target: test-examples }
          - { os: ubuntu-24.04, python: "3.14", target: test-newest }
          - { os: ubuntu-24.04-arm, python: "3.13", target: test-quick }
          - { os: macos-15, python: "3.13", target: test-quick }
    env:
      # PyTorch is only the tests' reference, and its build on PyPI brings gigabytes of CUDA.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: requirements.lock
      - if: runner.os == 'Linux'
        run: sudo test/install_tools.sh
      - run: make ${{ matrix.target }}
