"""What a run has changed on the disk, and taking that back.

The engine knows nothing of runs:

    store      contents, each kept once under its SHA-256
    manifest   a folder's state at one moment, and the differences between two
    attributes a file's extended attributes and ACLs
    cursor     a place in a real folder, reached through no link
    scan       a real folder -> a manifest
    merge      three manifests -> the one that is wanted, and the conflicts
    restore    a manifest -> the real folder

`checkpoints` is what the store remembers of each run, and the other modules build on that:

    recording     a checkpoint before the launch, and its completion after verification
    putting_back  protected paths that the seal could not guard; `protection` only tells of them
    obeyed        what tools obey unasked; `sweep` finds new repositories
    gate          what may pass between a project and its copy
    in_home       what a run leaves in its private home for later runs to obey
    setting_aside renaming what was planted where nothing was recorded
    summary, git  the report's `changes`
    history       whether one commit builds on another
    overview      what a diff lists and what it sums up; `patch` writes it
    undo          undo, redo, and going back to a checkpoint
    moved_in      what a run only moved into its folder, which an undo keeps
    unstored      files that the store lacks, which an undo keeps too
    confinement   the run's rules, for a bisect
    pruning       the store's bounds
"""
