"""macOS. Written from Apple's sources, and not yet run on a Mac.

Only `libsystem`, `poller`, `table` and `host` need one. The rest decides what to ask of them, and
runs anywhere. Paths in comments are those of apple-oss-distributions/xnu 11417 (macOS 15).
"""
