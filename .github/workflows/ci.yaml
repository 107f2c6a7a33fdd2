name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          # For GPU images, for .python-version, and as `python3` (the last one).
          python-version: |
            3.12
            3.14
            3.15
      # As root: the script installs system packages, and the cluster test makes namespaces.
      - run: sudo --preserve-env env "PATH=$PATH" bash .ci/run
