name: Regression gate
description: Check the goldens, compare with the base revision, and keep the report and the pending goldens

inputs:
  python:
    description: The interpreter that has your project installed. The gate is installed into it if it is absent
    default: python
  pytest-args:
    description: Arguments that select the gate's tests, quoted as for a shell
    default: ""
  command:
    description: A command that runs the gate in place of pytest, such as a nox session
    default: ""
  compare:
    description: "`report` only warns if head differs from base, `require` fails, and `skip` does not compare"
    default: report
  base:
    description: The revision to compare with. By default, what the pull request or the merge group is merged into
    default: ""
  link:
    description: Ignored paths, such as weights, that base and head both need, one on each line
    default: ""
  working-directory:
    description: pytest's root directory
    default: .
  artifact:
    description: The name of the artifact, which must be unique in the run
    default: regress-${{ github.job }}-${{ runner.os }}-${{ runner.arch }}

runs:
  using: composite
  steps:
    - name: Gate, report and comparison
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        GATE_PYTHON: ${{ inputs.python }}
        GATE_ARGUMENTS: ${{ inputs.pytest-args }}
        GATE_COMMAND: ${{ inputs.command }}
        GATE_COMPARE: ${{ inputs.compare }}
        GATE_BASE: ${{ inputs.base }}
        GATE_EVENT_BASE: ${{ github.event.pull_request.base.sha || github.event.merge_group.base_sha }}
        GATE_LINK: ${{ inputs.link }}
      run: bash "$GITHUB_ACTION_PATH/gate.sh"
    - name: Keep the report and the pending goldens
      if: ${{ !cancelled() }}
      uses: actions/upload-artifact@bbbca2ddaa5d8feaa63e36b76fdaad77386f024f # v7.0.0
      with:
        name: ${{ inputs.artifact }}
        path: |
          ${{ inputs.working-directory }}/.regress/pending/
          ${{ inputs.working-directory }}/.regress/report.html
        include-hidden-files: true
        overwrite: true
