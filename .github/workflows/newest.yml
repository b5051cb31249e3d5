# Pull requests are gated on a pinned torch. This shows what the newest release of every dependency breaks.
name: newest

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions: {}

concurrency:
  group: ${{ github.workflow }}

jobs:
  newest:
    name: gate and tests (newest torch)
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        with:
          python-version: "3.13"
      - name: Install the CPU build of the newest torch
        run: |
          python -m pip install nox uv
          python -m venv .nox/shared
          uv pip install --python .nox/shared/bin/python --torch-backend cpu torch torchvision
      - name: Gate
        run: nox -s regression
      - name: Tests
        if: ${{ !cancelled() }}
        run: nox -s tests
