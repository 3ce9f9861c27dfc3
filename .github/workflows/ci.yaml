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

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # pip installs the demo from this clone
      - uses: actions/setup-python@v5
        with:
          # The first is for the oldest Dask, and the last becomes python3.
          python-version: |
            3.10
            3.12
      # Some tests make network namespaces, or act as a second user.
      - run: |
          sudo git config --system --add safe.directory '*'
          sudo env "PATH=$PATH" .ci/run
