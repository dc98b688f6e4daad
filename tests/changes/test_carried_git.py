"""Git between a project and its copy: both ways, on request, and backwards. Git is the judge."""

import os
import shutil
import signal
import traceback
from unittest import mock

import pytest

from sandbox.errors import SandboxError
from sandbox.features.changes.store import Store
from support.git_pairs import FORGET, START, STATE, Sides, commit
from support.grids import any_of
from support.marks import when_full

CLASH = f"git switch -qc topic; {commit('a', 'topic')}; git switch -q main; {commit('a', 'main')}"
MUCH = f"""git mv src lib; git commit -qm moved; git tag -a v1 -m one; git branch -qD old x
git branch x/y; git switch -qc topic; {commit("c")}; git gc -q; echo s >s; git stash -qu
git notes add -m note; echo staged >a; git add a; echo more >>a; git rm -q c
touch intended; git add -N intended"""
OLD_REFS = f"""git switch -qc old; {commit("old")}; git switch -q main; git branch x; git tag v0
git pack-refs --all"""


@pytest.fixture
def empty(tmp_path):
    with Store(str(tmp_path / "state")) as store:
        yield Sides(tmp_path.resolve(), store)


@pytest.fixture
def sides(empty):
    empty.user(START)
    return empty


def joining(notices):
    return notices.partition("to join them: ")[2].splitlines()[0]


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
@pytest.mark.parametrize("carries", [True, False])
def test_all_of_git_comes_and_can_be_taken_back_after_gc(empty, carries, algorithm):
    before = empty.user(f"export GIT_DEFAULT_HASH={algorithm}; {START}; {OLD_REFS}; {STATE}")
    empty.begin(carries)
    after = empty.run(f"{MUCH}; {STATE}")
    empty.close()
    if not carries:
        assert empty.user(STATE) == before and empty.pair.release()
        shutil.rmtree(empty.copy)
        assert "branch topic: made, 2 new commits" in empty.apply().git
    assert not empty.pair.holds_work()
    for step, wanted in ((empty.undo, before), (empty.redo, after)):
        assert empty.user(f"{FORGET}; {STATE}") != wanted
        step()
        assert empty.user(STATE) == wanted
        empty.assert_sound()


def test_the_users_work_in_git_reaches_the_run(sides):
    sides.user(OLD_REFS)
    sides.begin()
    sides.user(MUCH.replace("git switch -qc topic", ":") + "; git remote add fork ../fork")
    sides.user("echo : >.git/hooks/pre-commit; chmod +x .git/hooks/pre-commit")
    assert not sides.exchange()
    sides.assert_alike()
    assert sides.run("git config remote.fork.url; .git/hooks/pre-commit") == "../fork"
    assert sides.close() == sides.undo() == ""
    assert not sides.pair.holds_work()


def test_an_exchange_with_nothing_to_do_writes_nothing(sides):
    sides.begin()
    sides.run(commit("c"))
    sides.exchange()
    times = f"find . {sides.copy} -printf '%p %C@\\n'"
    before = sides.user(times)
    sides.exchange()
    assert sides.user(times) == before


@pytest.mark.slow
def test_many_commits_leave_no_packs_and_a_large_one_leaves_one(sides):
    sides.begin()
    for number in range(5):
        sides.run(commit(f"c{number}"))
        sides.exchange()
    assert not list(sides.project.glob(".git/objects/pack/*"))
    sides.run(
        "for n in $(seq 150); do seq $n 400 >f$n; done; git add .; git commit -qm n; git gc -q"
    )
    sides.exchange()
    assert len(list(sides.project.glob(".git/objects/pack/*.pack"))) == 1
    sides.assert_alike()


@pytest.mark.parametrize("staged", ["", "git add notes"])
def test_when_both_commit_the_command_that_is_given_joins_them(sides, staged):
    sides.user("seq 9 >a; git commit -qam lines")
    sides.begin()
    sides.run(f"sed -i 1s/1/run/ a; git add a; {commit('new')}; echo later >>new; git rm -q src/b")
    sides.user(f"sed -i 9s/9/user/ a; git commit -qam mine; echo n >notes; {staged}")
    sides.exchange()
    sides.run("git commit -q --amend -m theirs")
    command = joining(sides.close())
    assert sides.log() == ["mine", "lines", "first"] and not sides.pair.holds_work()
    sides.user(f"export TMPDIR=$HOME; mkdir sub; cd sub; {command}")
    assert {"mine", "theirs"} < set(sides.log())
    assert sides.user("git status -s; git show HEAD:a").split() == [
        *("M", "new", "??", "notes", "run", *"2345678", "user")
    ]
    sides.assert_sound()


def test_a_join_with_a_conflict_is_an_ordinary_merge_in_progress(sides):
    sides.begin()
    sides.run(f"{commit('c')}; {commit('a', 'theirs')}")
    sides.user(commit("a", "mine"))
    said = sides.user(f"export TMPDIR=$HOME; {joining(sides.close())} || git status -s")
    assert said.splitlines()[-2:] == ["UU a", "A  c"]
    assert "theirs" in sides.user("git checkout -qm a; cat a")
    assert sides.user("echo both >a; git commit -qam joined; git status -s") == ""
    assert {"mine", "theirs"} < set(sides.log())


def test_a_join_during_the_run_reaches_it(sides):
    sides.begin()
    sides.run(commit("c"))
    sides.user(commit("d"))
    sides.exchange()
    sides.user("git --work-tree=$(mktemp -dp ~) merge -q $(git branch --list 'sandbox-*')")
    sides.exchange()
    sides.run(commit("e"))
    assert sides.close() == ""
    sides.assert_alike()


def test_a_reset_by_the_user_is_not_taken_back(sides):
    sides.user(commit("unwanted"))
    sides.begin()
    sides.run(commit("c"))
    sides.user("git reset -q --hard HEAD~")
    assert "are on branch sandbox-" in sides.close()
    assert sides.log() == ["first"]


def test_what_the_user_has_staged_is_never_overwritten(sides):
    sides.begin(carries=False)
    sides.run(commit("a", "theirs"))
    sides.user("echo only-here >a; git add a; echo a >a")
    sides.close()
    assert "are on branch sandbox-" in sides.apply().notices[0]
    assert sides.user("git show :a") == "only-here"


@pytest.mark.parametrize(
    ("begin", "why", "end"),
    [
        ("git switch -q topic", "you are on branch topic", "git switch -q main"),
        ("git merge topic || :", "middle of a merge", "git merge --abort"),
        ("git rebase topic || :", "middle of a rebase", "git rebase --abort"),
        *when_full(("git cherry-pick topic || :", "cherry-pick", "git cherry-pick --abort")),
    ],
)
def test_the_carry_pauses_for_the_user_and_then_goes_on(sides, begin, why, end):
    sides.user(CLASH)
    sides.begin()
    state = sides.user(f"{begin}\n{STATE}").splitlines()[-5:]
    sides.run(commit("c"))
    assert why in sides.exchange()
    assert sides.user(STATE).splitlines()[-5:] == state
    sides.user(end)
    assert not sides.exchange()
    sides.assert_alike()
    assert sides.log()[0] == "c"


def test_what_a_pause_has_kept_back_can_be_applied_after_the_copy_is_reused(sides):
    paused = sides.begin()
    sides.user("git switch -qc mine")
    sides.run(commit("c"))
    sides.close()
    sides.begin()
    assert sides.run("git log --all --format=%s") == "first"
    with pytest.raises(SandboxError, match="you are on branch mine"):
        sides.apply(pair=paused)
    sides.user(f"git switch -q main; git branch -qD mine; git commit -q --amend -m anew; {FORGET}")
    sides.apply(pair=paused)
    assert sides.log("--branches=sandbox-*") == ["c", "first"]
    sides.assert_sound()


@pytest.mark.parametrize("carries", [True, False])
@pytest.mark.parametrize("command", ["merge", "rebase"])
def test_an_operation_that_the_run_finishes_comes_whole_and_can_be_undone(sides, command, carries):
    sides.user(f"{CLASH}; git {command} topic || :")
    before = sides.user(f"{STATE}; git status")
    sides.begin(carries)
    sides.run("echo both >a; git add a")
    assert not sides.exchange()
    sides.run(f"git {command} --continue")
    sides.close()
    if not carries:
        sides.apply()
    assert sides.user("git status") == sides.run("git status")
    sides.assert_alike()
    sides.user(FORGET)
    sides.undo()
    assert sides.user(f"{STATE}; git status") == before
    sides.user(f"echo mine >a; git add a; git {command} --continue")
    sides.assert_sound()


def test_a_rebase_that_the_user_aborts_ends_in_the_copy_too(sides):
    sides.user(f"{CLASH}; git rebase topic || :")
    sides.begin()
    sides.user("git rebase --abort")
    assert not sides.exchange()
    assert sides.user("git status") == sides.run("git status")
    sides.assert_alike()


def test_a_merge_that_the_run_leaves_can_be_finished(sides):
    sides.user(CLASH)
    sides.begin()
    sides.run("git merge topic || :")
    assert "the run is in the middle of a merge" in sides.exchange()
    sides.close()
    assert sides.user("git status -s") == "UU a"
    sides.user("echo both >a; git commit -qam joined")
    assert "topic" in sides.log()


def test_a_rebase_that_the_run_leaves_is_never_obeyed_and_loses_nothing(sides):
    sides.user(f"{CLASH}; echo unsaved >src/b")
    sides.begin()
    sides.run(f"{commit('c')}; git rebase --autostash -x 'touch ~/ran' topic || :")
    sides.close()
    assert sides.user("git status -s") == "M src/b"
    sides.apply()
    assert "rebase" not in sides.user("git status") and "c" in sides.log("--all")
    assert sides.user("git show stash:src/b") == "unsaved"
    sides.assert_sound()


@pytest.mark.parametrize(
    "script",
    [
        f"{commit('held')}; {commit('c')}",
        f"{commit('held')}; git update-ref refs/remotes/o/main HEAD; git tag t; {commit('c')}",
        f"git switch -qc other; {commit('held')}; git switch -q main; git merge -q --no-ff other",
    ],
)
def test_commits_that_touch_a_held_path_wait_until_it_is_accepted(sides, script):
    sides.begin()
    sides.run(script)
    sides.exchange()
    sides.run("git commit -q --allow-empty -m more")
    sides.close()
    assert sides.log("--branches --tags --remotes") == ["first"]
    assert sides.user("git ls-files held") == "" and "held" in sides.log("--glob=refs/sandbox")
    assert ".git/refs/heads/main" in sides.pair.waiting()
    sides.apply()
    assert sides.log() == ["first"]
    sides.apply("held")
    sides.assert_alike()
    assert not sides.pair.holds_work()


def test_a_commit_that_holds_a_repository_waits_until_it_is_discarded(sides):
    sides.begin()
    sides.run(f"git init -q --bare x; touch x/objects/o x/refs/r; git add x; {commit('c')}")
    sides.close()
    assert sides.log() == ["first"] and sides.user("git ls-files x/HEAD") == ""
    assert "c" in sides.log("--all")
    sides.pair.discard()
    assert sides.log("--all") == ["first"]


def test_a_repository_that_cannot_be_copied_does_not_stop_the_run(sides):
    sides.user("mv .git/config ~/config; ln -s ~/config .git/config")
    sides.begin()
    sides.run("test ! -e .git; echo c >c")
    assert "the run had no .git" in sides.close()
    assert sides.user("git status -s") == "?? c"


def test_a_held_file_that_is_the_users_own_can_be_committed(sides):
    sides.user(f"git switch -qc other; {commit('held')}; git switch -q main; echo mine >held")
    sides.begin()
    sides.run("git branch like-other other; git add -A; git commit -qm all")
    sides.close()
    sides.assert_alike()


def test_a_held_file_that_only_the_history_has_is_accepted_by_its_branch(sides):
    sides.begin()
    sides.run(f"{commit('held')}; git rm -q held; git commit -qm gone")
    sides.close()
    assert list(sides.pair.waiting()) == [".git/refs/heads/main"]
    sides.apply(".git/refs/heads/main")
    sides.assert_alike()


def test_an_upstream_is_carried_and_other_settings_wait_for_their_names(sides):
    sides.user("git init -q --bare ~/far; git remote add origin ~/far; echo '# mine' >>.git/config")
    before = sides.user("cat .git/config; ls .git/hooks")
    sides.begin()
    sides.run(f"""{commit("c")}; git push -qu origin main; git config core.pager 'e"vil'
    git config branch.b.remote ext::evil; echo evil >.git/hooks/pre-push; git replace HEAD HEAD~""")
    sides.close()
    assert sides.user("git status -sb; git replace -l") == "## main...origin/main"
    assert sorted(sides.pair.waiting()) == [".git/config", ".git/hooks/pre-push"]
    for named in ((), (".git",), (".",)):
        sides.apply(*named)
        assert sides.user("grep -rl vil .git/config .git/hooks/pre-push || :") == ""
    sides.apply(".git/config")
    assert list(sides.pair.waiting()) == [".git/hooks/pre-push"]
    sides.apply(".git/hooks")
    assert sides.user("git config core.pager; cat .git/hooks/pre-push") == 'e"vil\nevil'
    sides.undo()
    assert sides.user("cat .git/config; ls .git/hooks") == before


def test_a_password_in_the_settings_never_reaches_the_copy_and_is_never_replaced(sides):
    address = "https://me:{}@example.com/"
    sides.user(f"git remote add a {address.format('pass-one-1234')}")
    sides.user(f"git config url.{address.format('pass-two-1234')}.insteadOf short:")
    sides.begin()
    sides.user(f"git remote add b {address.format('pass-three-1234')}")
    sides.exchange()
    assert "pass-" not in sides.run("git config remote.b.url; cat .git/config")
    before = sides.user("git config -l --local")
    sides.run("git config remote.a.url $(git config remote.a.url | sed s/example/other/)")
    sides.close()
    sides.apply(".git/config")
    assert sides.user("git config -l --local") == before


def test_a_commit_that_holds_a_stand_in_waits(sides):
    sides.user("git remote add a https://me:pass-one-1234@example.com/")
    sides.begin()
    sides.run("git config remote.a.url >c; git add c; git commit -qm c")
    sides.close()
    assert sides.log() == ["first"] and ".git/refs/heads/main" in sides.pair.waiting()


def test_the_next_run_sees_nothing_that_the_last_one_planted(sides):
    sides.user(f"git gc -q; {commit('d')}")
    sides.begin(carries=False)
    sides.run(f"""git config core.pager evil; echo evil >.git/hooks/post-commit; {commit("c")}
    git init -q src; echo /evil >.git/objects/info/alternates; echo evil >.git/commondir
    for f in .git/objects/pack/*.pack .git/objects/??/*; do
        chmod u+w $f; cp -p $f ~/t; printf evil | dd of=$f conv=notrunc status=none; touch -r ~/t $f
    done; chmod 0 .git/logs""")
    sides.close()
    sides.begin()
    assert sides.run("grep -rl evil .git || :; ls -A src") == "b"
    sides.assert_alike()


def test_an_undo_leaves_the_commits_on_which_the_user_has_built(sides):
    sides.begin()
    for side, name in ((sides.run, "c"), (sides.user, "mine"), (sides.run, "d")):
        side(f"echo {name} >{name}; git add {name}")
        sides.exchange()
        side(f"git commit -qm {name}")
        sides.exchange()
    sides.close()
    assert "branch main stays: it has later commits" in sides.undo()
    assert sides.log() == ["mine", "c", "first"]
    assert sides.user("git status -s") == "D c"
    sides.redo()
    sides.assert_alike()


def test_an_undo_leaves_the_branch_that_the_run_made_and_the_user_works_on(sides):
    sides.begin()
    sides.run(f"git switch -qc topic; {commit('c')}")
    sides.close()
    sides.user(commit("mine"))
    sides.undo()
    assert sides.user("git branch --show-current") == "topic"
    assert sides.log() == ["mine", "c", "first"]


def test_an_undo_during_the_run_reaches_the_copy(sides):
    sides.begin()
    sides.run(commit("c"))
    sides.undo()
    sides.exchange()
    assert sides.log() == ["first"]
    sides.assert_alike()


def test_an_undo_waits_for_the_users_rebase(sides):
    sides.user(CLASH)
    sides.begin()
    sides.run(commit("c"))
    sides.close()
    sides.user("git rebase topic || :")
    with pytest.raises(SandboxError, match="middle of a rebase"):
        sides.undo()


def test_a_branch_gets_what_was_left_uncommitted(sides):
    sides.begin(carries=False)
    sides.run(f"{commit('c')}; mkdir -p x/y; echo z >x/y/z; rm -r src a; ln -s c src; touch held")
    sides.close()
    sides.user(commit("mine"))
    for name, cause in (("main", "exists already"), ("../a", "does not allow")):
        with pytest.raises(SandboxError, match=cause):
            sides.apply(branch=name)
    assert sides.apply(branch="second").git == ["branch second: made, 2 new commits"]
    assert sides.user("git merge -q second; git status -s; git ls-files").split() == [
        *("c", "mine", "src", "x/y/z")
    ]
    assert list(sides.pair.waiting()) == ["held"]
    sides.assert_sound()


def test_a_branch_of_only_uncommitted_work_starts_where_the_run_did(sides):
    sides.begin(carries=False)
    sides.run("echo theirs >a")
    sides.close()
    sides.user(commit("mine"))
    sides.apply(branch="second")
    assert sides.user("git log -1 --format=%s second~; git show second:a") == "first\ntheirs"


@any_of("layout", count=5)
@pytest.mark.parametrize(
    "layout",
    [
        "git -C ~/first worktree add -q $PWD",
        "git clone -q --bare ~/first ~/bare; git -C ~/bare worktree add -q $PWD",
        "git clone -q --shared ~/first .",
        "git clone -q --separate-git-dir ~/apart ~/first .",
        "git clone -q --depth 1 file://$HOME/first .",
        "git clone -q --sparse --filter=blob:none file://$HOME/first .",
        "git clone -q ~/first .; git update-index --split-index; echo x >a; git add a; git rm -q d",
        "git clone -q ~/first .; git sparse-checkout set --sparse-index other",
        "git init -q",
        "git clone -q ~/first .; mv .git/objects ~/objects; ln -s ~/objects .git/objects",
    ],
    ids=[
        "worktree",
        "bare",
        "shared",
        "apart",
        "shallow",
        "partial",
        "split",
        "sparse",
        "unborn",
        "link",
    ],
)
def test_git_is_whole_in_the_copy_of_any_layout(empty, layout):
    empty.user(f"""mkdir ~/first; cd ~/first; {START}; {commit("d")}; git gc -q
    git config uploadpack.allowFilter 1; cd ~/project; {layout}""")
    before = empty.user(STATE)
    empty.begin()
    assert str(empty.top) not in empty.run(
        "git rev-parse --git-common-dir; cat .git/objects/info/* || :"
    )
    assert empty.run(STATE) == before
    empty.run(f"git worktree prune; {commit('c')}; git switch -qc topic; touch e; git add e")
    empty.exchange()
    empty.user(commit("f"))
    empty.exchange()
    empty.assert_alike()
    assert empty.close() == "" and not empty.pair.holds_work()
    assert empty.user("git -C ~/first status -s") == ""


def test_a_branch_of_another_worktree_is_never_moved(sides):
    sides.user("git worktree add -q ~/linked")
    sides.begin()
    assert "outside the sandbox" in sides.run("git switch linked 2>&1 || :")
    sides.run(f"{commit('c')}; git update-ref refs/heads/linked HEAD")
    sides.close()
    assert sides.log("linked") == ["first"] and sides.log() == ["c", "first"]


def test_the_commits_of_the_runs_own_worktrees_come_as_branches(sides):
    sides.begin()
    sides.run(f"""git worktree add -q ~/side; git worktree add -q --detach ~/loose
    cd ~/side; {commit("c")}; cd ~/loose; {commit("d")}""")
    sides.close()
    assert sorted(sides.log("--branches")) == ["c", "d", "first"]
    assert len(sides.user("git worktree list").splitlines()) == 1


@pytest.mark.parametrize("carries", [True, False])
def test_a_worktree_that_the_run_adds_in_the_project_is_one_there_too(sides, carries):
    before = sides.user(f"{STATE}; git worktree list")
    sides.begin(carries)
    sides.run(f"git worktree add -q trees/x; cd trees/x; {commit('c')}")
    sides.exchange()
    after = sides.run(f"cd trees/x; {commit('d')}; touch left; {STATE}")
    sides.close()
    if not carries:
        sides.apply()
    assert sides.user(f"cd trees/x; {STATE}") == after and not sides.pair.holds_work()
    sides.undo()
    assert sides.user(f"{STATE}; git worktree list; test ! -e trees") == before
    sides.redo()
    sides.begin()
    sides.run(f"cd trees/x; {commit('e')}")
    sides.close()
    assert sides.user("cd trees/x; git status -s; git log -1 --format=%s x") == "?? left\ne"
    sides.assert_sound("trees/x")


def test_submodules_are_carried_and_a_new_one_waits(sides):
    sides.user("git clone -q . ~/library; git submodule -q add ~/library old; git commit -qm old")
    before = sides.user(f"{STATE}; cd old; {STATE}")
    sides.begin()
    sides.run(f"""git submodule -q add ~/library new; git -C new config core.pager evil
    ln -sf ../../../a .git/modules/new/ORIG_HEAD
    (cd old; {commit("c")}); git commit -qam both""")
    sides.close()
    assert sides.log("--all") and sides.user("git -C old log -1 --format=%s") == "c"
    assert not (sides.project / "new/.git").exists()
    sides.apply("new/.git", ".gitmodules")
    assert (
        sides.user("git status -s; git -C new status -s; git -C new config core.pager || :") == ""
    )
    assert sides.log()[0] == "both" and sides.user("find new/.git -type l") == ""
    for folder in (".", "old", "new"):
        sides.assert_sound(folder)
    sides.undo()
    assert sides.user(f"{STATE}; cd old; {STATE}") == before
    assert not (sides.project / "new").exists()
    sides.redo()
    assert sides.user("git status -s; git -C new log --format=%s") == "first"


def test_a_repository_that_the_user_makes_or_removes_is_followed(empty):
    empty.begin()
    empty.user(START)
    empty.exchange()
    empty.assert_alike()
    empty.user("rm -rf .git")
    empty.exchange()
    assert not (empty.copy / ".git").exists()


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs")
def test_a_branch_gets_a_new_file_as_git_lfs_would_commit_it(sides):
    sides.user("git lfs install; git lfs track '*.bin'; git add .; git commit -qm large")
    sides.begin(carries=False)
    sides.run("mkdir d; for f in n.bin d/n.bin d/n.raw d/plain.bin; do echo $f >$f; done")
    sides.run("cd d; git lfs track '*.raw'; echo 'plain.bin -filter' >>.gitattributes")
    sides.close()
    sides.apply("d/.gitattributes", branch="second")
    sides.user("git switch -qf second; git lfs fsck")
    assert sides.user("git lfs ls-files -n; git status -s").split() == [
        "d/n.bin",
        "d/n.raw",
        "n.bin",
    ]
    assert sides.user("cat n.bin d/plain.bin").split() == ["n.bin", "d/plain.bin"]


def test_commits_undone_from_another_branch_are_not_lost_to_a_redo(sides):
    sides.user("git branch other")
    sides.begin()
    sides.run(commit("c"))
    sides.close()
    after = sides.user(STATE)
    sides.user("git switch -q other")
    sides.undo()
    sides.user("git switch -q main")
    with pytest.raises(SandboxError, match="branch main is checked out; switch"):
        sides.redo()
    sides.user("git switch -q other")
    sides.redo()
    assert sides.user(f"git switch -q main; {STATE}") == after
    sides.undo()
    assert sides.user("git status -s") == "" and "c" not in sides.log()


def test_commits_that_had_to_stay_go_with_a_later_undo(sides):
    before = sides.user(STATE)
    sides.begin()
    sides.run(commit("c"))
    sides.close()
    sides.user("git commit -q --allow-empty -m mine; git reset -q HEAD~2 -- c")
    assert "branch main stays" in sides.undo()
    sides.user("git reset -q --soft HEAD~")
    sides.undo()
    assert sides.user(STATE) == before


@pytest.mark.slow
def test_large_files_come_with_their_commits(sides):
    sides.user("git lfs install; git lfs track '*.bin'; git add .; " + commit("old.bin"))
    sides.begin(carries=False)
    sides.run(f"rm old.bin; git checkout -q .; {commit('new.bin')}; echo changed >>old.bin")
    sides.close()
    sides.apply(branch="second")
    sides.user("git switch -q second; git lfs fsck")
    assert sides.user("git status -s; cat *.bin").split() == ["new.bin", "old.bin", "changed"]


@pytest.mark.parametrize(
    "harm",
    [
        "rm -rf .git",
        f"rm -rf .git; git init -q -b main; {commit('c')}",
        "rm -rf .git/refs/heads .git/packed-refs",
        "echo junk >.git/HEAD",
        "rm .git/packed-refs; mkfifo .git/packed-refs",
        "rm -rf .git; ln -s ~/project/.git .git",
        "mv .git/refs ~/refs; ln -s ~/refs .git/refs",
    ],
)
def test_the_repository_outlives_a_run_that_wrecks_its_own(sides, harm):
    refs = "git for-each-ref refs/heads/[mox]* refs/tags; git ls-files -s"
    before = sides.user(f"{OLD_REFS}; {refs}")
    sides.begin()
    sides.run(harm)
    sides.exchange()
    sides.close()
    assert sides.user(refs) == before
    assert ("c" in sides.log("--all")) == ("commit" in harm)
    sides.assert_sound()


def forged(kind, text):
    return f"$(printf {text} | git hash-object -w --literally -t {kind} --stdin)"


NO_AUTHOR = forged("commit", '"tree $t\\n\\nx"')


def tree_with(name):
    raw = "$(git rev-parse HEAD:a | sed 's/../\\\\x&/g')"
    tree = forged("tree", f'"100644 {name}\\0"{raw}')
    return f"echo $(git commit-tree -p HEAD -m x {tree}) >.git/refs/heads/main"


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        ("cp -f $(place HEAD:a) $(place HEAD:c)", "missing or damaged"),
        ("rm -f $(place HEAD:c)", "missing or damaged"),
        ("p=$(place HEAD:c); rm -f $p; mkfifo $p", "not a plain file"),
        ("echo $(git rev-parse HEAD:a) >.git/refs/heads/main", "names no commit"),
        (tree_with(".GIT"), "malformed"),
        (tree_with("../x"), "malformed"),
        (f"t=$(git write-tree); echo {NO_AUTHOR} >.git/refs/heads/main", "malformed"),
        ("git rev-parse HEAD >.git/shallow", None),
    ],
)
def test_damaged_objects_do_not_reach_the_repository(sides, harm, cause):
    sides.begin()
    place = "place() { git rev-parse $1 | sed 's,..,.git/objects/&/,'; }"
    sides.run(f"{place}; {commit('c')}; {harm}")
    assert (cause or "") in sides.close()
    assert sides.log() == ["c", "first"][bool(cause) :]
    assert (sides.project / "c").exists()
    sides.assert_sound()


def test_a_lock_of_gits_is_respected(sides):
    sides.begin()
    sides.run(commit("c"))
    ref = (
        "reftable/tables.list" if (sides.project / ".git/reftable").exists() else "refs/heads/main"
    )
    for lock in (".git/index.lock", f".git/{ref}.lock"):
        (sides.project / lock).touch()
        sides.exchange()
        assert sides.log() == ["first"]
        (sides.project / lock).unlink()
    sides.exchange()
    sides.assert_alike()


def test_commits_that_a_lock_keeps_out_at_the_end_can_be_applied(sides, monkeypatch):
    monkeypatch.setattr("sandbox.features.changes.repositories.exchange.PATIENCE", 0)
    sides.begin()
    sides.run(commit("c"))
    (lock := sides.project / ".git/index.lock").touch()
    assert f"waits, since {lock} exists" in sides.close()
    lock.unlink()
    sides.apply()
    sides.assert_alike()


def test_a_malformed_commit_comes_only_by_force(sides):
    sides.begin()
    sides.run(f"t=$(git write-tree); echo {NO_AUTHOR} >.git/refs/heads/odd")
    assert "--force" in sides.close()
    sides.apply(force=True)
    assert sides.user("git branch --list odd") == ""
    sides.apply(".git/refs/heads/odd", force=True)
    assert sides.user("git branch --list odd") == "odd"


def test_a_commit_between_the_plan_and_the_move_is_not_lost(sides):
    sides.begin()
    sides.run(commit("c"))
    rename, pending = os.rename, [commit("mine")]

    def commit_first(*arguments, **keywords):
        if pending and str(arguments[0]).startswith("tmp_obj"):
            sides.user(pending.pop())
        rename(*arguments, **keywords)

    with mock.patch("os.rename", commit_first):
        sides.exchange()
    assert "to join them" in sides.close()
    assert sides.log() == ["mine", "first"] and "c" in sides.log("--branches")


@pytest.mark.slow
def test_the_next_exchange_finishes_one_that_was_killed_at_any_rename(sides):
    before = sides.user(f"{OLD_REFS}; {STATE}")
    pair = sides.begin()
    sides.run(MUCH)
    rename, state, kills = os.rename, str(sides.top / "state"), 0

    def exchange_until_renamed():
        """Each attempt gets a little further, since what the last one did is not done again."""

        def rename_and_die(old, new, **keywords):
            rename(old, new, **keywords)
            if old.isdigit():
                os.kill(os.getpid(), signal.SIGKILL)

        with mock.patch("os.rename", rename_and_die), Store(state) as store:
            type(pair).load(store, pair.run_id).exchange()

    for _ in range(30):
        if not (child := os.fork()):
            try:
                exchange_until_renamed()
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        if not (status := os.waitpid(child, 0)[1]):
            break
        assert status == signal.SIGKILL
        kills += 1
        assert sides.user("git fsck --no-dangling --no-progress 2>&1") == ""
    assert kills > 4
    sides.close()
    sides.assert_alike()
    sides.undo()
    assert sides.user(STATE) == before
