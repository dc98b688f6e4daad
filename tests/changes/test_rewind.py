"""Taking back single steps, between two real folders. Git is the judge of the commits."""

import os
import random
import shutil
from contextlib import closing, suppress

import pytest

from sandbox.errors import ConflictError, SandboxError
from sandbox.features.changes import manifest
from sandbox.features.changes.carry import rewinding, sides, undoing
from sandbox.features.changes.carry.rewinding import Steps
from sandbox.features.changes.checkpoints import Checkpoint, Folder
from sandbox.features.changes.manifest import Selection
from sandbox.features.changes.store import Store
from sandbox.features.steps import reading
from sandbox.features.steps.log import Log
from sandbox.features.steps.recorder import log_moves
from sandbox.records.folder import StateFolder
from support.git_pairs import FORGET, START, STATE, Sides, commit
from support.grids import any_of


class Stepping(Sides):
    def steps(self, *scripts):
        for script in scripts:
            self.run(script)
            self.exchange()
            self.pair.begin_step(self.pair.state.step + 1)

    def rewind(self, step=None, since=None, *paths, **wish):
        chosen = {"selection": Selection(paths), "named": paths} if paths else {}
        steps = Steps(step or since, is_open=not step)
        return rewinding.rewind(self.pair, steps, undoing.Wish(**chosen, **wish))

    def replay(self):
        return rewinding.replay(self.pair, undoing.Wish())

    def files(self, folder=None):
        top = folder or self.project
        found = (p for p in top.rglob("*") if p.is_file() and ".git" not in p.parts)
        return {str(p.relative_to(top)): " ".join(p.read_text().split()) for p in found}

    def diffed(self):
        return [c.path for c in manifest.differences(self.store, *self.pair.own_work())]

    def give_copy_away(self):
        assert self.pair.release()
        shutil.rmtree(self.copy)


@pytest.fixture
def both(tmp_path):
    with Store(str(tmp_path / "state")) as store:
        (made := Stepping(tmp_path.resolve(), store)).user(START)
        yield made


FIRST = {"a": "a", "src/b": "b"}


@pytest.mark.parametrize("when", ["live", "over", "copy reused"])
def test_a_step_goes_and_the_others_and_the_users_lines_stay(both, when):
    both.begin()
    both.steps("echo 1 >>a", "echo 2 >>a; rm -r src; mkdir d; echo new >d/n", "echo 3 >>a")
    both.user("echo mine >>a")
    if when != "live":
        both.close()
    if when == "copy reused":
        both.give_copy_away()
    whole = both.files()
    foreseen = both.rewind(2, is_dry=True).changes
    assert both.files() == whole
    assert [c.path for c in both.rewind(2).changes] == [c.path for c in foreseen]
    assert both.files() == (without := {"a": "a 1 3 mine", "src/b": "b"})
    assert when != "live" or both.files(both.copy) == without
    assert both.diffed() == ["a"]
    assert not both.rewind(2).changes
    both.replay()
    assert (both.files(), both.replay()) == (whole, None)
    both.rewind(2)
    both.undo()
    assert both.files() == {"a": "a mine", "src/b": "b"}
    assert not both.rewind(3).changes and not both.pair.holds_work()
    both.redo()
    assert both.files() == without


def test_lines_that_a_later_step_changed_are_a_conflict(both):
    both.begin()
    both.steps("echo one >a; touch new", "echo two >a")
    with pytest.raises(ConflictError, match="--since 1") as raised:
        both.rewind(1)
    assert (raised.value.paths, both.files()) == (["a"], FIRST | {"a": "two", "new": ""})
    both.rewind(1, None, "new")
    assert both.files() == FIRST | {"a": "two"}
    both.rewind(since=1)
    assert both.files() == FIRST
    with pytest.raises(SandboxError, match="no step 9"):
        both.rewind(9)


@pytest.mark.parametrize("carries", [True, False])
def test_the_last_commits_go_and_one_in_the_middle_becomes_a_change(both, carries):
    both.begin(carries)
    side = both.user if carries else both.run
    both.steps(commit("c"), commit("d"))
    after_two = side(STATE)
    both.steps(f"{commit('e')}; git tag v1", f"git switch -qc topic; {commit('f')}")
    after_four = side(STATE)
    both.close()
    both.rewind(4)
    assert "later commits" in both.rewind(1).notices[0]
    assert side("git status -s; git log --format=%s").split() == ["D", "c", *"edc", "first"]
    both.replay()
    both.rewind(since=3)
    assert side(f"{FORGET}; {STATE}") == after_two
    both.replay()
    both.replay()
    assert side(STATE) == after_four
    assert not both.rewind(since=3).notices
    both.pair.describe(described := Checkpoint("run", [Folder("", "")]))
    told = described.details["carried"]
    assert (told["commits"], [each["how"] for each in told["branches"]]) == (2, ["moved"])
    if not carries:
        both.apply()
    assert both.user(STATE) == after_two
    both.assert_sound()
    assert "stays" not in both.undo()
    assert (both.log(), both.user("git status -s"), both.files()) == (["first"], "", FIRST)


@pytest.mark.parametrize("carries", [True, False])
def test_a_live_run_goes_on_from_the_rewound_commit(both, carries):
    both.begin(carries)
    both.steps(commit("c"), commit("d"))
    both.rewind(since=2)
    assert both.run("git status -s; git log --format=%s").split() == ["c", "first"]
    both.steps(commit("e"))
    both.close()
    if not carries:
        both.apply()
    assert (both.log(), both.user("git status -s")) == (["e", "c", "first"], "")
    both.undo()
    assert (both.log(), both.files()) == (["first"], FIRST)


@pytest.mark.parametrize("is_reused", [False, True])
def test_work_that_waits_is_taken_back_where_it_waits(both, is_reused):
    both.begin()
    both.steps("echo 1 >held", "echo 2 >>held; touch new")
    both.close()
    if is_reused:
        both.give_copy_away()
    both.rewind(2)
    assert both.files() == FIRST and both.pair.waiting() == {"held": "held"}
    both.rewind(1)
    assert not both.pair.holds_work()
    both.replay()
    both.apply("held")
    assert both.files() == FIRST | {"held": "1"}


def test_a_held_content_that_nobody_accepted_does_not_come_by_an_undo(both):
    both.begin()
    both.steps("echo evil >held", "rm held", "echo fine >held")
    both.close()
    both.apply("held")
    assert "held back" in both.rewind(since=2).notices[0]
    assert both.files()["held"] == "fine"
    both.rewind(None, 2, "held")
    assert both.files()["held"] == "evil"


def test_a_step_that_arrived_with_later_ones_goes_alone(both):
    both.begin()
    both.user("git switch -qc elsewhere")
    both.steps("echo 1 >>a", "echo 2 >>a")
    assert both.files() == FIRST
    both.user("git switch -q main")
    both.steps("echo 3 >>a")
    both.rewind(2)
    assert both.files()["a"] == "a 1 3"
    both.rewind(3)
    assert both.files()["a"] == "a 1"


@pytest.mark.parametrize("is_applied", [False, True])
def test_a_step_leaves_a_copy_and_what_was_applied_of_it(both, is_applied):
    both.begin(carries=False)
    both.steps("echo 1 >>a", "echo 2 >>a; rm src/b", "echo 3 >>a")
    both.close()
    if is_applied:
        both.apply()
    both.rewind(2)
    assert both.files(both.copy) == (wanted := FIRST | {"a": "a 1 3"})
    assert both.files() == (wanted if is_applied else FIRST)
    assert both.pair.holds_work() != is_applied and both.diffed() == ["a"]
    both.apply()
    assert both.files() == wanted
    both.undo()
    assert both.files() == FIRST
    both.apply()
    assert both.files() == wanted


@pytest.mark.parametrize("writes", [1, 2])
def test_an_interrupted_rewind_is_finished_by_the_next(both, monkeypatch, writes):
    both.begin()
    both.steps("echo 1 >>a", "echo 2 >>a; touch held", "echo 3 >>a")
    both.close()
    real, calls = sides.restore, iter(range(1, 9))

    def dying(*arguments, **keywords):
        failures = real(*arguments, **keywords)
        if next(calls) == writes:
            raise KeyboardInterrupt
        return failures

    monkeypatch.setattr(sides, "restore", dying)
    with pytest.raises(KeyboardInterrupt):
        both.rewind(2)
    both.rewind(2)
    assert both.files()["a"] == "a 1 3" and not both.pair.holds_work()
    both.replay()
    assert both.files()["a"] == "a 1 2 3" and both.pair.waiting() == {"held": "held"}


@any_of("seed", count=4)
@pytest.mark.parametrize("seed", range(12))
def test_after_random_rewinds_just_the_standing_steps_lines_are_there(both, seed):
    chance, names = random.Random(seed), ["a", "src/b"]
    both.begin(carries := seed % 3 != 0)
    touched, gone, rewinds = {}, set(), []
    for _ in range(14):
        action = chance.choice(["step", "step", "one", "since", "redo"] if touched else ["step"])
        if action == "step":
            touched[number := len(touched) + 1] = name = chance.choice(names)
            both.steps(f"echo {number} >>{name}; touch made{number}")
        elif action == "redo":
            with suppress(ConflictError):  # a later step has added a line at the same place
                assert bool(both.replay()) == bool(rewinds)
                gone -= rewinds.pop() if rewinds else set()
        else:
            first = chance.choice(list(touched))
            taken = {n for n in touched if n == first or (action == "since" and n > first)} - gone
            both.rewind(*((first,) if action == "one" else (None, first)))
            gone |= taken
            rewinds += [taken] * bool(taken)
        files = both.files(both.copy)
        assert files == both.files() or not carries
        lines = {int(word) for name in names for word in files[name].split()[1:]}
        made = {int(name[4:]) for name in files if name.startswith("made")}
        assert lines == made == touched.keys() - gone


@pytest.mark.parametrize("has_other_work", [True, False])
def test_a_rewind_can_be_taken_back_after_a_whole_undo_and_its_redo(both, has_other_work):
    both.begin()
    both.steps("touch other" if has_other_work else "true", "echo new >new; echo 2 >>a")
    both.close()
    whole = both.files()
    both.rewind(2)
    both.undo()
    both.redo()
    both.replay()
    assert both.files() == whole


def test_a_deletion_can_be_taken_back_after_a_whole_undo_and_its_redo(both):
    both.begin()
    both.steps("echo new >new; touch other", "rm new")
    both.close()
    both.undo()
    assert not both.rewind(2).changes
    both.replay()
    both.redo()
    both.rewind(2)
    assert both.files() == FIRST | {"new": "new", "other": ""}


def test_an_applied_step_is_taken_back_for_good_once_the_copy_has_gone(both):
    both.begin(carries=False)
    both.steps("echo 1 >>a; touch new", "touch other")
    both.close()
    both.apply()
    whole = both.files()
    both.give_copy_away()
    both.rewind(1)
    both.undo()
    assert list(both.pair.waiting()) == ["other"]
    both.redo()
    both.replay()
    assert (both.files(), both.diffed()) == (whole, ["a", "new", "other"])
    assert not both.pair.holds_work()


def test_applied_commits_wait_no_more_once_their_undo_is_taken_back(both):
    both.begin(carries=False)
    both.steps(commit("c"), commit("d"))
    both.close()
    both.apply()
    both.undo()
    both.rewind(since=2)
    both.replay()
    assert both.pair.holds_work()
    both.redo()
    assert (both.log(), both.pair.holds_work()) == (["d", "c", "first"], False)


def test_a_state_for_a_bisect_lacks_just_what_stays_undone(both):
    def tried():
        with both.pair.locked():
            gone = rewinding.taken_back(both.pair)
            moves = [move for move in both.pair.journal.moves() if move.after]
            states = [rewinding.without(both.pair, gone, m.after, m.number) for m in moves]
        return [b"".join(manifest.Reader(both.store, s).read("a", 99).split()) for s in states]

    both.begin()
    both.steps("echo 1 >>a; touch other", "echo 2 >>a")
    both.rewind(1, None, "a")
    both.steps("sed -i '1i 3' a")
    assert tried() == [b"a", b"a2", b"3a2"]
    both.replay()
    assert tried() == (as_made := [b"a1", b"a12", b"3a12"])
    undoing.undo(both.pair, undoing.Wish(Selection(["a"])))
    assert tried() == [b"a"] * 3
    both.undo()
    assert tried() == as_made


def test_a_step_that_was_taken_back_before_it_was_logged_has_its_files(both):
    both.begin()
    both.steps("touch new")
    both.rewind(1)
    with closing(StateFolder(both.store.state_folder)) as state:
        log = Log.create(state, "run", [])
        log_moves(log, both.pair, 0)
        os.close(log.fd)
        assert [step["files"] for step in reading.read(state.path, "run")] == [["new"]]
