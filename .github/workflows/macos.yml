name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: macos-15, python: "3.11" } # has no os.waitid
          - { os: macos-15-intel, python: "3.12" } # passes variadic arguments differently
          - { os: macos-26, python: "3.13" }
          - { os: macos-latest, python: "3.14" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install the programs that the tests drive
        run: brew install tmux
      - name: Run the tests
        run: make test slow-test
      - name: Show what works on this Mac
        if: always()
        run: .venv/bin/sandbox doctor
