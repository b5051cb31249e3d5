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
    name: lint, gate and tests (${{ matrix.runner }})
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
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
        with:
          python-version: "3.12"
      - name: Install nox
        run: python -m pip install nox
      - name: Install actionlint
        if: ${{ matrix.runner == 'ubuntu-24.04' }}
        run: |
          go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
          echo "$(go env GOPATH)/bin" >>"$GITHUB_PATH"
      - name: Lint
        run: nox -s lint
      - name: Gate
        if: ${{ !cancelled() }}
        uses: ./.github/actions/gate # zizmor: ignore[self-repository] actionlint rejects the `$/` form
        with:
          python: .nox/shared/bin/python
          command: nox -s regression
          pytest-args: tests/gate
      - name: Portability
        if: ${{ !cancelled() && matrix.runner == 'ubuntu-24.04' }}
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
