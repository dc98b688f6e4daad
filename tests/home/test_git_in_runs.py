"""Everyday git: it works under `sandbox agent`, and wherever it cannot, a closing hint says so."""

import shutil

import pytest

from support import PYTHON
from support.grids import any_of

IDENTITY = "[user]\nname = t\nemail = t@example.com\n[init]\ndefaultBranch = main\n"


def started(house, settings=""):
    house.put({".gitconfig": IDENTITY + settings, "src/my project/sub/file": "one\n"})
    house.outside("git init -q; git add -A; git commit -qm start --no-gpg-sign")
    return house


def with_remote(house):
    house.outside("git clone -q --bare . .git/far.git; git remote add origin .git/far.git")
    return house


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


def hints(done):
    return "\n".join(done.report["notices"])


@any_of("house")
def test_stash_clean_hooks_and_worktrees_work(house):
    started(house).put({"src/my project/.git/hooks/pre-commit": "#!/bin/sh\ntouch ~/checked\n"})
    copy = "import shutil, tempfile; shutil.copytree('.', tempfile.mkdtemp() + '/c')"
    script = f"""echo two >>sub/file; touch new; git stash -qu; test -z "$(git status -s)"
        git stash pop -q; git clean -fdq; test ! -e new; {PYTHON} -c "{copy}"
        git commit -qam work; test -e ~/checked
        git worktree add -q .claude/worktrees/try; touch .claude/worktrees/try/work"""
    done = house.agent(script=script)
    assert done.report["alerts"] == [] and "git " not in hints(done)
    assert (house.project / ".claude/worktrees/try/work").exists()


def test_an_agents_profile_alone_has_no_placeholder_for_git_to_trip_over(house):
    script = "touch new; git stash -qu"
    started(house).run("--profile", "claude", script=script)
    done = house.start("--profile", "workspace", "--protect", ".claude/", script=script).finish()
    assert (done.returncode != 0) == ("placeholder for .claude" in hints(done))


@pytest.mark.slow
@any_of("house")
def test_a_commit_from_a_subfolder_is_made_and_can_be_undone(house):
    started(house).put({"src/my project/top": ""})
    script = """echo two >>file; git commit -qam work
        for file in ../top ../.git/hooks/pre-commit; do echo x >$file || true; done"""
    house.agent(script=script, cwd=house.project / "sub")
    assert house.outside("git log --format=%s; cat top") == "work\nstart\n"
    assert not (house.project / ".git/hooks/pre-commit").exists()
    assert house.sandbox("undo", cwd=house.project / "sub").returncode == 0
    assert house.outside("git log --format=%s") == "start\n"


def test_a_worktree_outside_the_home_can_commit_into_it(one_house):
    apart = one_house.home.with_name("apart")
    started(one_house).outside(f"git worktree add -q {apart}")
    one_house.agent(script="git commit -q --allow-empty -m work", cwd=apart)
    assert one_house.outside("git log -1 --format=%s apart") == "work\n"


def test_a_link_in_the_place_of_git_opens_no_other_repository(one_house):
    house = started(one_house)
    house.outside("mv .git ~/other.git; ln -s ~/other.git .git")
    house.agent(script=f"! touch {house.home}/other.git/new", cwd=house.project / "sub")


@pytest.mark.slow
@any_of("house")
def test_a_branch_with_other_settings_keeps_them(house):
    started(house).put({"src/my project/.claude/notes.md": "old\n"})
    house.outside("""git add -A; git commit -qm old; git checkout -qb newer
        echo new >.claude/notes.md; git commit -qam new; git checkout -q main""")
    script = "git checkout -q newer; echo two >>sub/file; git commit -qam work"
    done = house.agent("--in-place", script=script)
    assert house.outside("git show newer:.claude/notes.md; cat .claude/notes.md") == "new\nold\n"
    assert "put back: .claude/notes.md" in done.report["alerts"][0]
    assert "may revert" in hints(done)

    house.outside("git checkout -qf main")
    done = house.start("--write", ".", "--protect", ".claude/", script=script).finish()
    is_reverted = house.outside("git show newer:.claude/notes.md") == "old\n"
    assert ("my project/.claude stayed as it was" in hints(done)) == (house.seal != "landlock")
    assert not is_reverted or "may revert" in hints(done)


@pytest.mark.slow
def test_settings_that_a_run_plants_are_gone_or_never_made(house):
    script = (
        "mkdir -p .claude; echo x >.claude/settings.json; echo x >.mcp.json; echo x >>.git/config"
    )
    config = (started(house).project / ".git/config").read_text()
    house.agent(script=script)
    done = house.start_agent("--in-place", script=script).finish()
    assert "put back" in done.report["alerts"][0]
    strict = house.start_agent("--in-place", "--strict", script=script).finish()
    assert strict.returncode == 125 if house.seal == "landlock" else strict.returncode in (1, 2)
    assert house.outside("git status -s") == ""
    assert (house.project / ".git/config").read_text() == config


@pytest.mark.slow
@any_of("house")
def test_an_upstream_that_cannot_be_saved_gets_a_hint_and_works_in_a_copy(house):
    with_remote(started(house))
    script = "git checkout -qb {0}; git push -qu origin {0}; git config branch.{0}.remote".format
    done = house.agent("--in-place", script=script("a") + " || true")
    assert "could not save an upstream for a; it works with --work-copy" in hints(done)
    done = house.start("--profile", "workspace", script=script("b")).finish()
    assert (done.out == "origin\n") != ("upstream for b" in hints(done))
    done = house.agent("--in-place", script="git checkout -qb tracking origin/a || true")
    assert "upstream for tracking;" in hints(done)
    done = house.agent(script=script("c"))
    assert done.out == "origin\n" and "upstream" not in hints(done)


@pytest.mark.slow
@any_of("house")
def test_a_submodule_gets_a_hint_and_works_in_a_copy(house):
    git = "git -c protocol.file.allow=always"
    started(house).outside(f"""git clone -q . ~/lib; {git} submodule -q add ~/lib lib
        git commit -qm lib; git submodule -q deinit -f lib; rm -rf .git/modules""")
    script = f"{git} submodule -q update --init; cat lib/sub/file"
    done = house.agent("--copy", "--read", "~/lib", script=script)
    assert done.out == "one\n" and "submodule" not in hints(done)
    done = house.start_agent("--in-place", "--read", "~/lib", script=script).finish()
    assert "cannot set up the submodule lib" in hints(done)


@pytest.mark.slow
@any_of("house")
@needs("git-lfs")
def test_large_files_get_a_hint_and_work_in_a_copy(house):
    house.put({".gitconfig": ""})
    with_remote(started(house)).outside("git lfs install --skip-repo")
    script = """git lfs track '*.bin' >/dev/null || true; echo large >a.bin; git add -A
        git commit -qm large; git push -q "file://$PWD/.git/far.git" main
        find .git/far.git/lfs/objects -type f | wc -l"""
    done = house.agent("--copy", script=script)
    assert done.out.split()[-1] == "1" and "lfs" not in hints(done)
    assert "git-lfs has no hook" in hints(house.start_agent("--in-place", script=script).finish())


@pytest.mark.slow
@any_of("house")
@needs("ssh-keygen")
def test_a_commit_is_signed_if_the_run_has_the_key_and_gets_a_hint_if_not(house):
    started(
        house, "[commit]\ngpgSign = true\n[gpg]\nformat = ssh\n[user]\nsigningKey = ~/.ssh/signing"
    )
    house.outside("mkdir ~/.ssh; ssh-keygen -qt ed25519 -N '' -f ~/.ssh/signing")
    script = "git commit -q --allow-empty -m work"

    def is_signed():
        return "SSH SIGNATURE" in house.outside("git cat-file commit HEAD")

    assert "not signed" in hints(house.agent(script=script)) and not is_signed()
    house.outside("git rebase -q --force-rebase --gpg-sign HEAD~")
    assert is_signed()
    done = house.start("--write", ".", "--hide", "~/.ssh", script=script).finish()
    assert done.returncode and "set to sign commits" in hints(done)
    for run in (
        house.agent,
        lambda *more, script: house.run("--profile=workspace", *more, script=script),
    ):
        said = hints(run("--read", "~/.ssh/signing", script=script))
        assert "sign commits" not in said and "commits are not signed" not in said and is_signed()


@pytest.mark.slow
@any_of("house")
def test_a_file_that_sends_git_to_other_settings_is_taken_away(house):
    house.outside("git init -q")
    plant = "mkdir evil; cp -R .git/objects .git/refs evil; echo ../evil > .git/commondir"
    house.agent(script=plant)
    assert house.outside("git rev-parse --git-common-dir; rm -rf evil") == ".git\n"
    done = house.agent("--in-place", script=plant)
    assert done.report["changes"]["put_back"] == [".git/commondir"]
    assert house.outside("git rev-parse --git-common-dir") == ".git\n"
