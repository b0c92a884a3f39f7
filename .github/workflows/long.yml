name: Long tests

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        target: [test-long, test-kills, test-fine-tuning, test-stock-configs, test-torch-2.1]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the Rust that Cargo.toml names
        run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$version" --profile minimal
          rustup default "$version"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Fetch the data that docs/building.md lists
        env:
          TEST_DATA_URL: ${{ vars.TEST_DATA_URL }}
        run: |
          sudo apt-get update -qq && sudo apt-get install -y -qq dataset-fashion-mnist
          mkdir "$RUNNER_TEMP/data"
          curl --fail --location "${TEST_DATA_URL:?set this repository variable to a .tar.gz of the test data}" \
            --output "$RUNNER_TEMP/data.tar.gz"
          tar -xzf "$RUNNER_TEMP/data.tar.gz" -C "$RUNNER_TEMP/data"
          echo "ISOTRAIN_TEST_DATA=$RUNNER_TEMP/data" >> "$GITHUB_ENV"
      - run: make ${{ matrix.target }}
