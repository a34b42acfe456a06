name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  CARGO_INCREMENTAL: 0
  CARGO_PROFILE_DEV_DEBUG: 0

jobs:
  everything:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run

  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      # With an argument it leaves out the server's tests, which send Unix signals and need Chromium.
      - run: scripts/test --quiet
        env:
          # The virtual GPUs of the other runners have no matrix units.
          KILN_SKIP_MATRIX_TESTS: ${{ runner.os != 'Linux' && '1' || '0' }}

  archive:
    if: github.event_name == 'push'
    strategy:
      fail-fast: false
      matrix:
        # The oldest Ubuntu, so that the files run with its C library or a later one.
        os: [ubuntu-22.04, ubuntu-22.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: scripts/archive
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.os }}
          path: target/archives/*.tar.gz
          if-no-files-found: error

  release:
    if: startsWith(github.ref, 'refs/tags/')
    needs: [everything, test, archive]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: |
          sha256sum ./*.tar.gz > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --generate-notes ./*.tar.gz SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
