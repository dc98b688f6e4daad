# An agent commits in one job, and a fresh job pushes the commits. The agent's job has no right to
# write, and the job that has one runs nothing that the agent could have written.
name: Agent

on:
  workflow_dispatch:
    inputs:
      task:
        description: What the agent should do
        required: true

permissions: {}

jobs:
  agent:
    runs-on: ubuntu-24.04
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v5
      - run: npm install --global @openai/codex
      - uses: OWNER/sandbox@COMMIT
        env:
          CODEX_API_KEY: ${{ secrets.CODEX_API_KEY }}
        with:
          profile: codex
          timeout: 30m
          command: codex exec --
          argument: ${{ inputs.task }}
      # Even `git bundle` obeys the repository's settings, so it runs confined too.
      - uses: OWNER/sandbox@COMMIT
        with:
          timeout: 2m
          options: --write . --net none --clean-env
          command: sh -c 'git bundle create agent.bundle "$0..HEAD"'
          argument: ${{ github.sha }}
      - name: Refuse a link, which the upload would follow
        run: test -f agent.bundle && test ! -L agent.bundle
      - uses: actions/upload-artifact@v4
        with:
          name: commits
          path: agent.bundle

  push:
    needs: agent
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          name: commits
          path: ${{ runner.temp }}/commits
      - name: Push the commits, without checking them out
        run: |
          git -c transfer.fsckObjects=true fetch "$RUNNER_TEMP/commits/agent.bundle" HEAD
          git merge-base --is-ancestor "$GITHUB_SHA" FETCH_HEAD
          # A changed workflow would run on the new branch, before anyone has read it.
          git diff --quiet "$GITHUB_SHA" FETCH_HEAD -- .github
          git push origin "FETCH_HEAD:refs/heads/agent/$GITHUB_RUN_ID"
