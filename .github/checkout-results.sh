#!/usr/bin/env bash
# Put the branch of results into ./stored. The first night starts it empty.
set -euo pipefail
git worktree add --quiet --detach stored
if git rev-parse --quiet --verify "refs/remotes/origin/$RESULTS_BRANCH" >/dev/null; then
    git -C stored switch --quiet --detach "refs/remotes/origin/$RESULTS_BRANCH"
else
    git -C stored switch --quiet --orphan "$RESULTS_BRANCH"
fi
