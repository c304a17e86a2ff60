name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  KESTREL_ALLOW_SKIPS: "1" # the real data and models are not in the repository

jobs:
  platforms:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2025]
        python: ["3.11", "3.14t", "3.15"]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install --only-binary safetensors -e ".[test]"
      - run: python -m pytest

  workflows:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: docker://rhysd/actionlint:1.7.12

  everything:
    runs-on: ubuntu-24.04
    container: python:3.11-bookworm
    steps:
      - uses: actions/checkout@v5
      - run: git config --global --add safe.directory "$PWD"
      - run: .ci/run
