name: gate

on:
  pull_request:
  merge_group:
  push:
    branches: [main]

permissions: {}

concurrency:
  group: ${{ github.workflow }}-${{ github.event.pull_request.number || github.sha }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  cpu:
    name: lint, gate and tests (${{ matrix.runner }}, torch ${{ matrix.torch }})
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, python: "3.11", torch: "2.14.1", main: true }
          - { runner: ubuntu-24.04, python: "3.13", torch: "2.10.0", main: false }
          - { runner: ubuntu-24.04-arm, python: "3.12", torch: "2.14.1", main: false }
          - { runner: macos-15, python: "3.13", torch: "2.14.1", main: false }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@3d3c42e5aac5ba805825da76410c181273ba90b1 # v7.0.1
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-python@5fda3b95a4ea91299a34e894583c3862153e4b97 # v7.0.0
        id: python
        with:
          python-version: ${{ matrix.python }}
      - name: Cache the environment
        id: cache
        uses: actions/cache@27d5ce7f107fe9357f9df03efb73ab90386fccae # v5.0.5
        with:
          path: .nox/shared
          key: ${{ matrix.runner }}-${{ steps.python.outputs.python-version }}-${{ matrix.torch }}-${{ hashFiles('pyproject.toml', 'noxfile.py', 'regression/plugin/entry.py') }}
      - name: Install nox and uv
        run: python -m pip install nox uv
      - name: Install the CPU build of torch
        if: ${{ steps.cache.outputs.cache-hit != 'true' }}
        env:
          TORCH: ${{ matrix.torch }}
        run: |
          python -m venv .nox/shared
          uv pip install --python .nox/shared/bin/python --torch-backend cpu "torch==$TORCH" torchvision
          nox -s regression -- --collect-only --quiet
      - name: Install actionlint
        if: ${{ matrix.main }}
        run: |
          go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
          echo "$(go env GOPATH)/bin" >>"$GITHUB_PATH"
      - name: Lint
        if: ${{ matrix.main }}
        run: nox -s lint
      - name: Gate
        if: ${{ !cancelled() }}
        uses: ./.github/actions/gate # zizmor: ignore[self-repository] actionlint rejects the `$/` form
        with:
          python: .nox/shared/bin/python
          command: nox -s regression
          pytest-args: tests/gate
          artifact: regress-${{ matrix.runner }}-torch-${{ matrix.torch }}
      - name: Portability
        if: ${{ !cancelled() && matrix.main }}
        run: nox -s portability -- --quick
      - name: Tests
        if: ${{ !cancelled() }}
        run: nox -s tests

  gpu:
    name: gate (GPU)
    # A fork's code reaches the runner only through the merge queue, once a maintainer has put it there.
    if: ${{ vars.GPU_RUNNER != '' && (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository) }}
    runs-on: ${{ vars.GPU_RUNNER }}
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
          python-version: "3.12"
      - name: Install
        run: |
          python -m pip install nox
          nox -s regression -- --collect-only --quiet
      - name: Gate
        uses: ./.github/actions/gate # zizmor: ignore[self-repository] actionlint rejects the `$/` form
        with:
          python: .nox/shared/bin/python
          command: nox -s gpu_regression
          pytest-args: tests/gate --device cuda

  # The one check to require. It always runs, because GitHub counts a skipped check as passed.
  all-green:
    name: all green
    if: ${{ always() }}
    needs: [cpu, gpu]
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    steps:
      - name: Every job that was due succeeded
        shell: python
        env:
          NEEDS: ${{ toJSON(needs) }}
          GPU_IS_DUE: ${{ vars.GPU_RUNNER != '' && (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository) }}
        run: |
          import json, os, sys

          results = {"cpu": "absent", "gpu": "absent"}
          results |= {job: need["result"] for job, need in json.loads(os.environ["NEEDS"]).items()}
          if os.environ["GPU_IS_DUE"] == "false" and results["gpu"] == "skipped":
              results["gpu"] = "not run: there is no GPU runner, or this is a fork's pull request"
          text = "".join(f"- {job}: {result}\n" for job, result in results.items())
          print(text)
          with open(os.environ["GITHUB_STEP_SUMMARY"], "a") as summary:
              summary.write(text)
          sys.exit(any(result != "success" and not result.startswith("not run") for result in results.values()))
