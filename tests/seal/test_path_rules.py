"""The platform-neutral reading of paths, against the standard library's."""

import os

from hypothesis import given, settings
from hypothesis import strategies as st

from sandbox_platform.posix import gitfolders, pathrules


def test_following_links_agrees_with_realpath(folder):
    (folder / "a/b").mkdir(parents=True)
    for name, target in {"up": "..", "a/far": folder / "a/b", "near": "a/b", "to": "near"}.items():
        (folder / name).symlink_to(target)
    names = st.sampled_from(["a", "b", "up", "far", "near", "to", "work", "..", ".", "", "none"])

    @given(st.lists(names, max_size=6))
    def check(parts):
        path = "/".join([str(folder), *parts])
        real, links = pathrules.follow(path)
        assert real == os.path.realpath(path)
        assert all(map(os.path.islink, links))

    check()


def test_a_loop_of_links_ends(folder):
    (folder / "loop").symlink_to("loop")
    assert not pathrules.PathRule(str(folder / "loop/below"), pathrules.HIDE).exists


def test_no_pointer_file_opens_a_folder_or_breaks_the_search(folder):
    @settings(max_examples=50)
    @given(st.binary(max_size=40), st.sampled_from([b"", b"gitdir: ", b"gitdir: ../"]))
    def check(text, prefix):
        (folder / ".git").write_bytes(prefix + text)
        assert gitfolders.find(str(folder)).folder is None

    check()
