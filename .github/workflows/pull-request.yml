# The library calls this from a workflow of its own. docs/pull-requests.md has the lines to copy.
name: Compare a pull request

on:
  workflow_call:
    inputs:
      suite:
        description: The repository of loaderbench, as OWNER/NAME. Empty means the one that you call.
        type: string
        default: ""
      suite-ref:
        description: Its branch, tag or commit. Empty means the one that you call.
        type: string
        default: ""
      asv-config:
        description: The path of your own asv.conf.json, if it is not at the top or one folder down.
        type: string
        default: ""
      install:
        description: The arguments for pip install, in your repository. Your own asv suite, or else your tests, then take the bundled suite's place.
        type: string
        default: ""
      tests:
        description: Beside an asv suite, use your tests for the changed code that it does not cover.
        type: boolean
        default: false
      submodules:
        description: Fetch the submodules. Turn this off if one is private, since the job has no secret.
        type: boolean
        default: true
      python-version:
        description: The Python in which everything runs.
        type: string
        default: "3.12"
      bench:
        description: A regular expression for the benchmarks. Empty means all.
        type: string
        default: ""
      budget:
        description: Seconds in which to time every reached case. With 0 the gate chooses a few.
        type: number
        default: 0
      threshold:
        description: The smallest slowdown that matters.
        type: string
        default: 2%
      packages:
        description: More packages, as NAME or NAME==VERSION with spaces between them.
        type: string
        default: ""
      strict:
        description: Fail if the answer is "Not verified".
        type: boolean
        default: false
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
    env:
      OWN: ${{ (inputs.asv-config || inputs.install) && 'yes' || '' }}
    steps:
      # Under pull_request_target that code could write to the caches of the main branch.
      - name: Refuse other events
        run: |
          if [ "$GITHUB_EVENT_NAME" != pull_request ] && [ "$GITHUB_EVENT_NAME" != push ]; then
            echo "::error::Call this workflow on pull_request, and on push to fill the caches."
            exit 1
          fi
      # Through JSON, since actionlint does not know these two of the job's properties.
      - uses: actions/checkout@v5
        with:
          repository: ${{ inputs.suite || fromJSON(toJSON(job)).workflow_repository }}
          ref: ${{ inputs.suite-ref || (inputs.suite && 'main') || fromJSON(toJSON(job)).workflow_sha }}
          persist-credentials: false
      # HEAD is the pull request merged into its base, which is the first parent. A project's
      # version may come from a tag, which only the whole history has.
      - uses: actions/checkout@v5
        with:
          path: library
          fetch-depth: ${{ env.OWN && '0' || '2' }}
          persist-credentials: false
      - name: Look for submodules and files in LFS
        id: more
        run: |
          cd library
          base=$(git rev-parse --verify --quiet 'HEAD^1' || git rev-parse HEAD)
          if git grep --quiet -e 'filter=lfs' -e '^\[submodule' "$base" HEAD -- '*.gitattributes' .gitmodules; then
            echo "base=$base" >>"$GITHUB_OUTPUT"
          fi
      # The action fetches those only for the commit that it checks out, and the clone keeps them.
      - if: steps.more.outputs.base
        uses: actions/checkout@v5
        with:
          path: library
          ref: ${{ steps.more.outputs.base }}
          fetch-depth: ${{ env.OWN && '0' || '2' }}
          submodules: ${{ inputs.submodules && 'recursive' || 'false' }}
          lfs: true
          persist-credentials: false
      - if: steps.more.outputs.base
        uses: actions/checkout@v5
        with:
          path: library
          fetch-depth: ${{ env.OWN && '0' || '2' }}
          submodules: ${{ inputs.submodules && 'recursive' || 'false' }}
          lfs: true
          persist-credentials: false
      - id: setup
        uses: ./.github/actions/setup
        with:
          python-version: ${{ inputs.python-version }}
          choose: ${{ !env.OWN && 'yes' || '' }}
          cache: ${{ !env.OWN && 'pull-request' || '' }}
          declared: "yes"
          packages: ${{ inputs.packages }}
      - name: Install the project
        if: env.OWN && github.event_name == 'pull_request'
        env:
          INSTALL: ${{ inputs.install || '.' }} ${{ inputs.packages }} ${{ (inputs.tests || !inputs.asv-config) && 'pytest' || '' }}
        run: |
          read -ra words <<<"$INSTALL"
          cd library && python -m pip install --quiet "${words[@]}"
      # Each piece holds a hash of all that it depends on, so an older commit's does no harm.
      - name: Restore the base's evidence
        if: ${{ !env.OWN && github.event_name == 'pull_request' }}
        uses: actions/cache/restore@v5
        with:
          path: ~/.cache/loaderbench/evidence
          key: evidence-${{ github.event.pull_request.base.sha }}
          restore-keys: evidence-
      - name: Compare
        if: github.event_name == 'pull_request'
        env:
          ASV_CONFIG: ${{ inputs.asv-config }}
          BENCH: ${{ inputs.bench }}
          BUDGET: ${{ inputs.budget || '' }}
          THRESHOLD: ${{ inputs.threshold }}
          ALLOW: ${{ inputs.allow-output-change && 'yes' || '' }}
          STRICT: ${{ inputs.strict && 'yes' || '' }}
          TESTS: ${{ inputs.tests && 'yes' || '' }}
          LABELS: ${{ toJSON(github.event.pull_request.labels.*.name) }}
        run: |
          options=(--bench="$BENCH" --threshold="$THRESHOLD")
          [ -z "$ASV_CONFIG" ] || options+=(--suite="$PWD/library/$ASV_CONFIG")
          [ -z "$OWN" ] || options+=(--writable=/)
          [ -z "$TESTS" ] || options+=(--tests)
          [ -z "$BUDGET" ] || options+=(--budget="$BUDGET")
          [ -z "$ALLOW" ] || options+=(--accept=output)
          [ -z "$STRICT" ] || options+=(--strict)
          while IFS= read -r label; do
            if [[ $label =~ ^accept-(failure|output|memory|time)(:|$) ]]; then options+=(--accept="${label#accept-}"); fi
          done < <(python3 -c 'import json, os; print(*json.loads(os.environ["LABELS"]), sep="\n")')
          echo '[pytest]' >pytest.ini  # or a project with no settings for pytest would get loaderbench's
          status=0
          (cd "./${OWN:+library}" && loaderbench compare HEAD^1 HEAD --markdown "${options[@]}") >answer.md || status=$?
          if [ ! -s answer.md ]; then
            echo "**The change could not be checked.** The log of this step says why." >answer.md
          fi
          tee -a "$GITHUB_STEP_SUMMARY" <answer.md
          exit "$status"
      # What a pull request saves only it can read. What the main branch saves, all of them can.
      - name: Examine the new base
        if: ${{ !env.OWN && github.event_name == 'push' }}
        env:
          BENCH: ${{ inputs.bench }}
        run: loaderbench compare HEAD --prepare --bench="$BENCH"
      - name: Save its evidence
        if: ${{ !env.OWN && github.event_name == 'push' }}
        uses: actions/cache/save@v5
        with:
          path: ~/.cache/loaderbench/evidence
          key: evidence-${{ github.sha }}
      - name: Generate the recordings
        if: github.event_name == 'push' && steps.setup.outputs.recordings
        run: loaderbench profile --bench='dataloaders\.Item|^interpolators' --out="$RUNNER_TEMP/profiles" || [ $? = 1 ]
      - name: Save the packages
        if: github.event_name == 'push' && steps.setup.outputs.packages
        uses: actions/cache/save@v5
        with:
          path: ~/.cache/loaderbench/packages
          key: ${{ steps.setup.outputs.packages }}
      - name: Save the recordings
        if: github.event_name == 'push' && steps.setup.outputs.recordings
        uses: actions/cache/save@v5
        with:
          path: ~/.cache/loaderbench/data
          key: ${{ steps.setup.outputs.recordings }}
