# Runs the same `make` targets as .ci/run, one job for each.
name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, test-export, test-runtime, test-examples, test-backends]
    steps:
      - uses: actions/checkout@v6
      - name: Install the Python of Raspberry Pi OS
        if: matrix.target == 'test-runtime'
        uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - name: Install the device toolchains
        if: matrix.target == 'test-export'
        run: sudo bash .ci/install-toolchains
      - name: Install a software Vulkan driver
        if: matrix.target == 'test-export'
        uses: mamba-org/setup-micromamba@v2
        with:
          environment-name: lavapipe
          create-args: --channel conda-forge mesa-lavapipe
          micromamba-root-path: ${{ runner.temp }}/micromamba
      - run: make ${{ matrix.target }}
        env:
          TCN_VULKAN_DRIVER: ${{ runner.temp }}/micromamba/envs/lavapipe/share/vulkan/icd.d/lvp_icd.x86_64.json
