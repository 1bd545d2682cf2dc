name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  make:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test RACE=1, demo, e2e, dist-check]
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # versions come from tags
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: make ${{ matrix.target }}
      - name: Make the cluster's logs readable
        if: failure() && matrix.target == 'e2e'
        run: sudo chown -R "$USER" out
      - uses: actions/upload-artifact@v4
        if: failure() && matrix.target == 'e2e'
        with:
          name: cluster-logs
          path: out/e2e

  guest:
    name: make guest
    runs-on: ubuntu-24.04
    container: debian:12 # the guest is made of Debian's packages
    timeout-minutes: 60
    steps:
      - run: apt-get update -qq && apt-get install -qq -y --no-install-recommends ca-certificates git make
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version: "1.26"
      - run: make guest
