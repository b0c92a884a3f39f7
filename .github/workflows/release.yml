name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  portable:
    strategy:
      matrix:
        include:
          - { os: ubuntu-latest, glibc: "2.17" }
          - { os: ubuntu-24.04-arm, glibc: "2.17" }
          - { os: macos-latest, glibc: "" }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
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
      - run: make wheel GLIBC=${{ matrix.glibc }}
      - name: Try it without the checkout's build
        run: |
          rm -rf target
          pip install dist/*.whl
          cd "$RUNNER_TEMP"
          isotrain doctor --nproc 2
      - uses: actions/upload-artifact@v4
        with:
          name: portable-${{ matrix.os }}
          path: dist/*.whl

  with-engine:
    # The oldest, since a wheel needs the C library that it was built with.
    runs-on: ubuntu-22.04
    timeout-minutes: 60
    strategy:
      matrix:
        torch: ["2.11.0", "2.12.0", "2.13.0", "2.15.0"]
    env:
      TORCH: ${{ matrix.torch }}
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
      # pip prefers a build number, so these must not lie in one index with the portable wheel.
      - name: Build, with the torch as the wheel's build number
        run: |
          pip install --no-cache-dir "torch==$TORCH" "nvidia-cuda-crt==13.*" "nvidia-cuda-cccl==13.*" wheel
          pip wheel --no-deps --wheel-dir dist .
          wheel tags --remove --build "${TORCH//./}" dist/*.whl
      - name: Try it without the checkout's build
        run: |
          rm -rf target
          pip install dist/*.whl
          cd "$RUNNER_TEMP"
          isotrain train fashion-mnist --set train.epochs=1
          python -c "import isotrain"
      - uses: actions/upload-artifact@v4
        with:
          name: torch-${{ matrix.torch }}
          path: dist/*.whl

  release:
    needs: [portable, with-engine]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --generate-notes ./*.whl
        env:
          GH_TOKEN: ${{ github.token }}
