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
    # The minimum Rust version, on the Debian whose kernels the guest boots.
    container: rust:1.95-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: rustup component add clippy rustfmt
      - run: bash .ci/run
