name: Docs

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
          cache: pip
      - run: pip install ".[docs]"
      - name: Build the manual, and run its tutorials
        run: sphinx-build -W docs docs/_build/html
      - uses: actions/upload-artifact@v4
        with:
          name: manual
          path: docs/_build/html
