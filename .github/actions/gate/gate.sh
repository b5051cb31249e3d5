#!/usr/bin/env bash
# The steps of action.yml. The report and the comparison are made even if the gate fails. Nothing is ever accepted.
set -euo pipefail

say() { printf '%s\n\n' "$1" >>"$GITHUB_STEP_SUMMARY"; }

base_revision() {
  local base=${GATE_BASE:-$GATE_EVENT_BASE}
  # A pull request is checked out merged into its branch, which may have moved since the event.
  if [[ -z $GATE_BASE && $GITHUB_EVENT_NAME == pull_request && $(git rev-parse HEAD) == "$GITHUB_SHA" ]]; then
    base=$(git cat-file -p HEAD | awk '$1 == "parent" && !seen++ { print $2 }')
  fi
  git rev-parse --quiet --verify --end-of-options "$base^{commit}" ||
    { git fetch --quiet --no-tags -- origin "$base" && git rev-parse FETCH_HEAD; }
}

compare() {
  local base path options=()
  if ! base=$(base_revision); then
    say "Not compared: the base revision could not be fetched. Check out with \`fetch-depth: 0\`."
    return 2
  fi
  options+=("--base=$base")
  while IFS= read -r path; do
    if [[ -n $path ]]; then options+=("--link=$path"); fi
  done <<<"$GATE_LINK"
  "$GATE_PYTHON" -m regression compare "${options[@]}" | tee -a "$GITHUB_STEP_SUMMARY"
}

case $GATE_COMPARE in
  report | require | skip) ;;
  *) echo "::error::compare must be report, require or skip" && exit 2 ;;
esac
"$GATE_PYTHON" -c "import regression.plugin" 2>/dev/null || "$GATE_PYTHON" -m pip install "$GITHUB_ACTION_PATH/../../.."
export PYTEST_ADDOPTS="${PYTEST_ADDOPTS:-} $GATE_ARGUMENTS"

status=0
if [[ -n $GATE_COMMAND ]]; then
  bash -euo pipefail -c "$GATE_COMMAND" || status=1
else
  "$GATE_PYTHON" -m pytest || status=1
fi
if ((status)); then
  say "## The gate failed"
  say "The artifact holds the report. If the change is meant, download it and run \`regress accept\` on it."
else
  say "## The gate passed"
fi
"$GATE_PYTHON" -m regression report || status=1

if [[ $GATE_COMPARE == skip || -z $GATE_BASE$GATE_EVENT_BASE ]]; then
  say "Not compared with a base revision."
elif ! compare; then
  if [[ $GATE_COMPARE == require ]]; then
    echo "::error::head is not shown to be identical to base; see the job summary"
    status=1
  else
    echo "::warning::head is not shown to be identical to base; see the job summary"
  fi
fi
exit "$status"
