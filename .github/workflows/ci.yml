name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # .ci/run is written for a fresh Debian machine, as root. Its tests make cgroups and namespaces.
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Get actionlint
        run: GOBIN="$RUNNER_TEMP" go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.7
        env:
          CGO_ENABLED: "0"
      - name: Run .ci/run
        run: >-
          exec docker run --rm --init --privileged --env CI=true --volume "$PWD:/source:ro"
          --volume "$RUNNER_TEMP/actionlint:/usr/local/bin/actionlint:ro"
          node:22-bookworm sh -c 'cp -R /source /checkout && cd /checkout && exec .ci/run'

  action:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v5
      - id: agent
        uses: ./
        continue-on-error: true
        with:
          command: sh -c 'setsid sleep 60 & sleep 60'
          timeout: 2s
          options: --strict
      - name: Check the outputs, the seal and the token
        env:
          RESULT: ${{ steps.agent.outputs.outcome }} ${{ steps.agent.outputs.verdict }}
          REPORT: ${{ steps.agent.outputs.report }}
        run: |
          test "$RESULT" = 'timed_out clean'
          test "$(jq -r .seal "$REPORT")" = namespaces
          if git config --get-regexp extraheader >/dev/null; then exit 1; fi
          jq -r '"chose \(.backend) \(.seal)"' "$REPORT"
