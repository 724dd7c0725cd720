# docs/nightly.md describes the variables and the one-time set-up.
name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions: {}

# Each night starts from the results of the night before.
concurrency: nightly

defaults:
  run:
    shell: bash

env:
  RESULTS_BRANCH: benchmark-results
  RESULTS: stored/${{ vars.LIBRARY_REPOSITORY || 'bundled' }}
  PIP_NO_CACHE_DIR: "1"

jobs:
  # The only job that runs the library's code. It can write nothing.
  measure:
    runs-on: ubuntu-24.04
    timeout-minutes: 340
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
          persist-credentials: false
      - if: vars.LIBRARY_REPOSITORY
        uses: actions/checkout@v5
        with:
          repository: ${{ vars.LIBRARY_REPOSITORY }}
          ref: ${{ vars.LIBRARY_BRANCH }}
          path: library
          fetch-depth: 0
          persist-credentials: false
      - id: setup
        uses: ./.github/actions/setup
        with:
          cache: shard-${{ matrix.shard }}
      - name: Check out the results
        run: .github/checkout-results.sh
      - name: Measure
        env:
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
          BENCH: ${{ vars.NIGHTLY_BENCH }}
          BUDGET: ${{ vars.NIGHTLY_BUDGET || 3600 }}
        # The status is acted on last, once the results and the caches are saved.
        run: |
          out="shards/${SHARD%/*}"
          mkdir -p "$out"
          status=0
          loaderbench nightly --shard="$SHARD" --bench="$BENCH" --budget="$BUDGET" \
            --results="$RESULTS" >"$out/summary.md" || status=$?
          [ -s "$out/summary.md" ] || status=2
          echo "$status" >"$out/status"
          cat "$out/summary.md" >>"$GITHUB_STEP_SUMMARY"
          if [ -f "$RESULTS/commits.jsonl" ]; then cp -r "$RESULTS" "$out/results"; fi
      - uses: actions/upload-artifact@v6
        with:
          name: shard-${{ matrix.shard }}
          path: shards
          overwrite: true
          retention-days: 7
      - name: Save the packages
        if: steps.setup.outputs.packages
        uses: actions/cache/save@v5
        with:
          path: ~/.cache/loaderbench/packages
          key: ${{ steps.setup.outputs.packages }}
      - name: Save the recordings
        if: steps.setup.outputs.recordings
        uses: actions/cache/save@v5
        with:
          path: ~/.cache/loaderbench/data
          key: ${{ steps.setup.outputs.recordings }}
      # In this job, so that "Re-run failed jobs" measures this shard again.
      - name: Fail if it could not measure
        run: |
          if grep -vx '[01]' shards/*/status; then
            echo "::error::This shard could not measure. Its log says why."
            exit 1
          fi

  publish:
    needs: measure
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
      issues: write
    outputs:
      site: ${{ steps.site.outputs.artifact_id && format('site-{0}', github.run_attempt) || '' }}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - if: vars.LIBRARY_REPOSITORY
        uses: actions/checkout@v5
        with:
          repository: ${{ vars.LIBRARY_REPOSITORY }}
          ref: ${{ vars.LIBRARY_BRANCH }}
          path: library
          fetch-depth: 0
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: actions/download-artifact@v7
        with:
          pattern: shard-*
          path: shards
          merge-multiple: true
      - name: Check out the results
        run: .github/checkout-results.sh
      # A regression in the results is known, and stays quiet. So until the issue has an alarm, it
      # waits beside them for a re-run or the next night.
      - name: Open or update the issue
        id: issue
        continue-on-error: true
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          RUN: ${{ github.server_url }}/${{ github.repository }}/actions/runs/${{ github.run_id }}
          LABEL: benchmark-regression
        run: |
          shopt -s nullglob
          for shard in shards/*; do
            grep -qsx 1 "$shard/status" || continue
            alarm=$(head -c 15000 "$shard/summary.md" && printf '\nFound by %s' "$RUN")
            name=$(sha256sum <<<"$alarm" | cut -c1-16)
            mkdir -p stored/.alarms
            [ -e "stored/.alarms/$name.sent" ] || echo "$alarm" >"stored/.alarms/$name.md"
          done
          for alarm in stored/.alarms/*.md; do
            number=${number:-$(gh issue list --label "$LABEL" --state open --json number --jq '.[0].number // empty')}
            if [ -n "$number" ]; then
              gh issue comment "$number" --body-file "$alarm"
            else
              gh label create "$LABEL" --force
              number=$(gh issue create --label "$LABEL" --title "Confirmed benchmark regressions" --body-file "$alarm")
            fi
            rm "$alarm"
            touch "${alarm%.md}.sent"
          done
      - name: Keep the results
        run: |
          loaderbench merge shards/*/results --results="$RESULTS"
          cd stored
          git add --all
          git diff --cached --quiet && exit 0
          git -c user.name='github-actions[bot]' \
            -c user.email='41898282+github-actions[bot]@users.noreply.github.com' \
            commit --quiet --message "Record the results of $(date -u +%F)"
          git push --quiet origin "HEAD:refs/heads/$RESULTS_BRANCH"
      - name: Build the dashboard
        run: loaderbench publish --results="$RESULTS" --html=site
      - id: site
        uses: actions/upload-pages-artifact@v5
        with:
          name: site-${{ github.run_attempt }} # a re-run cannot upload under the same name
          path: site
      - name: Fail if the issue could not be written
        if: steps.issue.outcome == 'failure'
        run: |
          echo "::error::The results are kept, but the issue lacks an alarm. Re-run this job."
          exit 1

  deploy:
    needs: publish
    if: ${{ !cancelled() && needs.publish.outputs.site }}
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v5
        with:
          artifact_name: ${{ needs.publish.outputs.site }}
