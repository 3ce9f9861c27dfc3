name: Dask's main branch

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  upstream:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install Dask from its main branch
        run: |
          sudo scripts/install-batch-systems
          pip install --editable '.[test]'
          pip install --no-deps --force-reinstall \
            git+https://github.com/dask/dask git+https://github.com/dask/distributed
      - run: sudo env "PATH=$PATH" pytest --numprocesses 6 --dist worksteal
