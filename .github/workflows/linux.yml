name: Linux

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    name: Lint, types, the wheel, the tests, vkd3d, and the Windows wheel under Wine
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v7
      - uses: mamba-org/setup-micromamba@v3
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: .ci/run

  versions:
    name: Python ${{ matrix.python }}, Keras ${{ matrix.keras }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include: # Keras 3.13 and later need Python 3.11.
          - { python: "3.10", keras: "3.12", numpy: "1.26" }
          - { python: "3.11", keras: "3.13", numpy: "2" }
          - { python: "3.11", keras: "3.14", numpy: "2" }
          - { python: "3.12", keras: "3.15", numpy: "2" }
          - { python: "3.12", keras: "3.16", numpy: "2" }
    env:
      OMP_NUM_THREADS: 1
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v6
        with:
          path: ~/.cache/keras-dml
          key: shaders-${{ strategy.job-index }}-${{ hashFiles('keras_dml/software/**') }}
      - run: pip install --no-cache-dir -e ".[test]" "keras==${{ matrix.keras }}.*" "numpy==${{ matrix.numpy }}.*"
      - run: python -m pytest -n auto --adapter software
