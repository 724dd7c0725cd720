# The library calls this from a workflow of its own. docs/nightly.md has the lines to copy.
name: Compare a pull request

on:
  workflow_call:
    inputs:
      suite:
        description: The repository of loaderbench, as OWNER/NAME.
        type: string
        required: true
      suite-ref:
        description: Its branch, tag or commit.
        type: string
        default: main
      bench:
        description: A regular expression for the benchmarks. Empty means all.
        type: string
        default: ""
      budget:
        description: Seconds of measuring.
        type: number
        default: 600
      allow-output-change:
        description: Pass even if a case's output differs.
        type: boolean
        default: false

# The pull request's code runs here, so there is no secret and nothing that can be written.
permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  PIP_NO_CACHE_DIR: "1"

jobs:
  compare:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      # Under pull_request_target that code could write to the caches of the main branch.
      - name: Refuse other events
        run: |
          if [ "$GITHUB_EVENT_NAME" != pull_request ]; then
            echo "::error::Call this workflow on pull_request only."
            exit 1
          fi
      - uses: actions/checkout@v5
        with:
          repository: ${{ inputs.suite }}
          ref: ${{ inputs.suite-ref }}
          persist-credentials: false
      # HEAD is the pull request merged into its base, which is the first parent.
      - uses: actions/checkout@v5
        with:
          path: library
          fetch-depth: 2
          persist-credentials: false
      - uses: ./.github/actions/setup
        with:
          cache: pull-request
      - name: Compare
        env:
          BENCH: ${{ inputs.bench }}
          BUDGET: ${{ inputs.budget }}
          ALLOW: ${{ inputs.allow-output-change && 'yes' || '' }}
        run: |
          loaderbench compare HEAD^1 HEAD --markdown --bench="$BENCH" --budget="$BUDGET" \
            ${ALLOW:+--allow-output-change} | tee -a "$GITHUB_STEP_SUMMARY"
