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
    # The Debian whose kernels the guest boots.
    container: rust:1.95-bookworm
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: rustup component add clippy rustfmt
      - run: bash .ci/run

  minimum-rust:
    runs-on: ubuntu-latest
    container: rust:1.88-bookworm
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - run: cargo check --locked --workspace --all-targets
