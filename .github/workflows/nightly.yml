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
      - uses: ./.github/actions/setup
        with:
          cache: shard-${{ matrix.shard }}
      - name: Check out the results
        run: .github/checkout-results.sh
      - name: Measure
        env:
          SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
          BENCH: ${{ vars.NIGHTLY_BENCH }}
          BUDGET: ${{ vars.NIGHTLY_BUDGET || 3600 }}
        # The last job reports the status. Failing here would keep the caches from being saved.
        run: |
          mkdir shard
          status=0
          loaderbench nightly --shard="$SHARD" --bench="$BENCH" --budget="$BUDGET" \
            --results="$RESULTS" >shard/summary.md || status=$?
          [ -s shard/summary.md ] || status=2
          echo "$status" >shard/status
          cat shard/summary.md >>"$GITHUB_STEP_SUMMARY"
          if [ -f "$RESULTS/commits.jsonl" ]; then cp -r "$RESULTS" shard/results; fi
      - uses: actions/upload-artifact@v4
        with:
          name: shard-${{ matrix.shard }}
          path: shard
          overwrite: true
          retention-days: 7

  publish:
    needs: measure
    if: ${{ !cancelled() }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      contents: write
      issues: write
    outputs:
      site: ${{ steps.site.outputs.artifact_id }}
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
      - uses: actions/download-artifact@v4
        with:
          pattern: shard-*
          path: shards
      # Before the results are kept, since from then on a regression is known and stays quiet.
      - name: Open or update the issue
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          RUN: ${{ github.server_url }}/${{ github.repository }}/actions/runs/${{ github.run_id }}
          LABEL: benchmark-regression
        run: |
          for shard in shards/*; do
            if grep -qsx 1 "$shard/status"; then head -c 15000 "$shard/summary.md" && echo; fi
          done >issue.md
          [ -s issue.md ] || exit 0
          echo "Found by $RUN" >>issue.md
          number=$(gh issue list --label "$LABEL" --state open --json number --jq '.[0].number // empty')
          if [ -n "$number" ]; then
            gh issue comment "$number" --body-file issue.md
          else
            gh label create "$LABEL" --force
            gh issue create --label "$LABEL" --title "Confirmed benchmark regressions" --body-file issue.md
          fi
      - name: Keep the results
        run: |
          .github/checkout-results.sh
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
        uses: actions/upload-pages-artifact@v4
        with:
          path: site
      - name: Fail if a shard could not measure
        env:
          MEASURED: ${{ needs.measure.result }}
        run: |
          if [ "$MEASURED" != success ] || grep -vx '[01]' shards/*/status; then
            echo "::error::A shard could not measure. Its log says why."
            exit 1
          fi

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
        uses: actions/deploy-pages@v4
