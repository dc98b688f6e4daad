"""The carry between two real folders: lines, renames, saves that come in between, and undo."""

import os
import random
import subprocess
from pathlib import Path

import pytest

from sandbox.errors import ConflictError
from sandbox.features.changes import manifest, restore
from sandbox.features.changes.carry import applying, files, lines, undoing
from sandbox.features.changes.carry.pair import Pair
from sandbox.features.changes.cursor import Cursor
from sandbox.features.changes.gate import Gate
from sandbox.features.changes.store import Store
from sandbox_platform.posix import swapping
from support import carry_model
from support.grids import any_of
from support.marks import needs_linux


def text(words):
    return "".join(f"{word}\n" for word in words.split()).encode()


@pytest.mark.parametrize(
    ("base", "source", "target", "merged", "new_base"),
    [
        ("a b c", "A b c", "a B c", "A B c", "A b c"),
        ("a", "a run", "a", "a run", "a run"),
        ("a run", "a", "a run user", "a user", "a"),
        ("a b", "x a b", "a b y", "x a b y", "x a b"),
        ("a b c", "a X c", "a X c d", "a X c d", "a X c"),
        ("a b c d", "A b c run", "a b c user", "A b c user", "A b c d"),
        ("a", "a run", "a user", "a user", "a"),
        ("a b c d", "a d", "a b new c d", "a b new c d", "a b c d"),
    ],
)
def test_only_the_same_lines_conflict(base, source, target, merged, new_base):
    found = lines.merge(text(base), text(source), text(target))
    assert found == (text(merged), text(new_base), new_base != source)


@pytest.mark.parametrize(
    ("base", "source", "target", "merged"),
    [
        (b"a\nb\n", b"A\nb\n", b"a\r\nB\r\n", b"A\r\nB\r\n"),
        (b"a\r\nb\r\n", b"A\nb\n", b"a\r\nB\r\n", b"A\nB\n"),
        (b"a\r\nb\nc\n", b"A\r\nb\nc\n", b"a\r\nb\nC\n", b"A\r\nb\nC\n"),
        (b"a\nb\n", b"A\nb\n", b"\xef\xbb\xbfa\nb\n", b"\xef\xbb\xbfA\nb\n"),
        (b"a\nrun", b"a", b"a\nrun\nuser\n", b"a\nuser\n"),
        (b"\xff\nb\n", b"\xfe\nb\n", b"\xff\nB\n", b"\xfe\nB\n"),
    ],
)
def test_the_form_in_which_an_editor_saves_is_no_conflict(base, source, target, merged):
    assert lines.merge(base, source, target)[::2] == (merged, False)


@pytest.mark.parametrize("other", [b"", b"a\n\0", "a\nb\n".encode("utf-16")])
def test_half_a_save_and_what_is_not_text_are_not_merged(other):
    assert lines.merge(b"a\n", b"a\nrun\n", other) is None


@pytest.mark.parametrize("length", [0, 3, 30, 3000])
def test_random_texts_keep_what_either_side_added(length):
    chance = random.Random(length)

    def edited(old, mark):
        new = list(old)
        for number in range(chance.randint(0, 5)):
            start = chance.randint(0, len(new))
            new[start : start + chance.randint(0, 2)] = [f"{mark}{number}"] * chance.randint(0, 1)
        return new

    for _ in range(3 if length > 100 else 300):
        old = ["top", *(str(chance.randrange(chance.choice([3, 9000]))) for _ in range(length))]
        base, run, user = (
            text(" ".join(["first", *each])) for each in (old, edited(old, "r"), edited(old, "u"))
        )
        assert lines.merge(base, run, base) == (run, run, False)
        assert lines.merge(base, base, user) == (user, base, False)
        assert lines.merge(base, run, run) == (run, run, False)
        merged, forced = (lines.merge(base, run, user, force) for force in (False, True))
        runs, users = (set(each.split()) - set(base.split()) for each in (run, user))
        assert users <= set(merged.target.split())
        assert runs <= set(forced.target.split())
        assert merged.has_conflict or merged.target == forced.target


class Sides:
    def __init__(self, top, store):
        self.project, self.copy, self.store = top / "project", top / "copy", store
        self.project.mkdir()
        self.copy.mkdir()

    def begin(self, script=":", carries=True, run="run"):
        self.user(script)
        assert Pair.release_copy(self.store, str(self.copy))
        gate = Gate.plain(project := str(self.project))
        self.pair = Pair.begin(self.store, run, project, str(self.copy), gate, carries)
        return self.pair

    def user(self, script):
        subprocess.run(["sh", "-ec", script], cwd=self.project, check=True)

    def run(self, script):
        subprocess.run(["sh", "-ec", script], cwd=self.copy, check=True)

    def both(self, user=":", run=":"):
        self.user(user)
        self.run(run)
        self.pair.exchange()


def held(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): " ".join(path.read_text().split()) for path in found}


@pytest.fixture
def sides(tmp_path):
    with Store(str(tmp_path)) as store:
        yield Sides(tmp_path.resolve(), store)


def edit(path, line, word):
    return f"sed '{line}s/.*/{word}/' {path} >../new; cat ../new >{path}"


def test_in_a_conflict_each_side_keeps_its_lines_and_the_rest_goes_on(sides):
    pair = sides.begin("seq 5 >f")
    sides.both(edit("f", 3, "user"), f"{edit('f', 3, 'run')}; {edit('f', 1, 'one')}")
    sides.both(edit("f", 5, "five"))
    assert held(sides.project) == {"f": "one 2 user 4 five"}
    assert held(sides.copy) == {"f": "one 2 run 4 five"}
    assert pair.waiting() == {"f": "conflict"}
    sides.both(run=edit("f", 3, "user"))
    assert pair.waiting() == {}


@pytest.mark.parametrize("renamer", ["user", "run"])
def test_an_edit_follows_the_other_sides_rename(sides, renamer):
    pair = sides.begin("mkdir d; seq 3 >d/f")
    editor = "run" if renamer == "user" else "user"
    sides.both(**{renamer: "mv d e", editor: "echo more >>d/f"})
    assert held(sides.project) == held(sides.copy) == {"e/f": "1 2 3 more"}
    assert pair.waiting() == {}
    undoing.undo(pair, undoing.Wish())
    assert held(sides.project) == ({"e/f": "1 2 3"} if renamer == "user" else {"d/f": "1 2 3 more"})


@pytest.mark.parametrize("name", ["taken", ".envrc"])
def test_a_file_keeps_its_old_name_while_the_new_one_waits(sides, name):
    pair = sides.begin("seq 4 >f")
    sides.both("echo mine >taken", f"cat f >{name}; echo more >>{name}; rm f")
    assert held(sides.project) == {"f": "1 2 3 4", "taken": "mine"}
    assert pair.waiting().keys() == {"f", name}


@pytest.mark.parametrize("again", ["echo new >f", "mkdir f; echo new >f/g", "mv g f"])
@pytest.mark.parametrize("name", ["taken", ".envrc"])
def test_a_file_stays_while_its_new_name_waits_though_the_old_is_used_again(sides, name, again):
    pair = sides.begin("seq 4 >f; echo g >g")
    sides.both("echo mine >taken", f"mv f {name}; {again}")
    assert held(sides.project) == {"f": "1 2 3 4", "g": "g", "taken": "mine"}
    applying.apply(pair, applying.Wish([".", name], force=True))
    assert held(sides.project) == held(sides.copy) | {"taken": held(sides.project)["taken"]}
    assert held(sides.project)[name] == "1 2 3 4"


NOTES = "printf '%s\\n' the-first-line the-second-line the-third-line >f"


@pytest.mark.parametrize("again", [":", "echo new >f"])
@pytest.mark.parametrize("name", ["taken", ".envrc"])
@pytest.mark.parametrize("is_at_once", [True, False])
def test_a_file_stays_however_much_is_rewritten_under_its_new_name(sides, is_at_once, name, again):
    pair = sides.begin(NOTES)
    before = held(sides.project)
    sides.user("echo mine >taken")
    sides.run(f"mv f {name}")
    if not is_at_once:
        pair.exchange()
    sides.both(run=f"sed -i 2,3s/.*/rewritten/ {name}; {again}")
    assert held(sides.project) == before | {"taken": "mine"}
    assert pair.waiting().keys() == {"f", name}
    applying.apply(pair, applying.Wish([".", name], force=True))
    assert held(sides.project) == held(sides.copy)


@pytest.mark.parametrize("again", [":", "echo new >f"])
@pytest.mark.parametrize(
    ("made", "rewritten"),
    [
        ("seq 9", "tail -2 f; echo other"),
        ("seq -f line-number-%g 30000", "echo other; tail -2 f"),
        ("seq -s, -f minified-%g 300", "sed s/-7,/-x,/ f"),
        ("yes $(seq -s- 200) | head -c 9M", "tr 1 2 <f"),
    ],
    ids=["short lines", "large", "one line", "too large to compare"],
)
def test_a_file_of_any_shape_stays_while_its_new_name_waits(sides, made, rewritten, again):
    pair = sides.begin(f"{made} >f; echo x >small")
    before = (sides.project / "f").read_bytes()
    sides.both("echo mine >taken", f"({rewritten}) >taken; rm f small; {again}")
    assert (sides.project / "f").read_bytes() == before
    assert pair.waiting().keys() == {"f", "taken"}


@pytest.mark.parametrize("again", [":", "echo new >f"])
def test_a_file_stays_if_its_rewritten_successor_cannot_be_written(sides, monkeypatch, again):
    sides.begin(NOTES)
    before, real = held(sides.project), swapping.rename_to_new

    def after_the_user(*arguments, **more):
        (sides.project / "g").write_text("mine")
        return real(*arguments, **more)

    monkeypatch.setattr(swapping, "rename_to_new", after_the_user)
    sides.both(run=f"head -1 f >g; echo rewritten >>g; rm f; {again}")
    assert held(sides.project) == before | {"g": "mine"}


def test_a_large_file_goes_though_another_waits(sides):
    sides.begin("seq -f one-of-many-%g 30000 >f")
    sides.both("echo mine >taken", "seq -f unrelated-%g 30000 >taken; rm f")
    assert held(sides.project) == {"taken": "mine"}


def test_a_deletion_passes_though_a_file_that_waits_has_always_shared_a_line(sides):
    pair = sides.begin(f"{NOTES}; (seq 4; echo fi) >>f; head -1 f >g")
    sides.both("echo mine >>g", "echo fi >>g; rm f")
    assert held(sides.project) == {"g": "the-first-line mine"}
    assert pair.waiting() == {"g": "conflict"}


@pytest.mark.parametrize("move", ["mv d e", "mv d e; mkdir d"])
@pytest.mark.parametrize("is_swapped", [False, True])
def test_what_a_kill_left_is_tidied_in_a_folder_that_has_moved(sides, is_swapped, move):
    sides.begin("mkdir d; echo old >d/f")
    if not (child := os.fork()):
        try:
            cursor = Cursor(sides.store, str(sides.project))
            cursor.enter("project")
            cursor.enter("d")
            cursor.make_writable()
            sides.user(f"echo half >d/{cursor.temporary}")
            with cursor.swapping("g", []):
                sides.user(f"echo saved >d/{cursor.outgoing}" if is_swapped else ":")
                os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    sides.both(move)
    assert held(sides.project) == {"e/f": "old"} | ({"e/g": "saved"} if is_swapped else {})


def test_an_edit_passes_while_a_duplicate_of_the_file_waits(sides):
    sides.begin("seq 4 >f")
    sides.both(run="cp f .envrc; sed s/2/two/ .envrc >../new; mv ../new f")
    assert held(sides.project) == {"f": "1 two 3 4"}


@pytest.mark.parametrize("backup", ["f~", "f___jb_old___"])
def test_an_edit_does_not_follow_a_file_that_an_editor_sets_aside_to_save(sides, backup):
    sides.begin("seq 3 >f")
    sides.both(f"mv f {backup}", "echo run >>f")
    sides.both(f"printf 'user\\n2\\n3\\n' >f; rm {backup}")
    assert held(sides.project) == held(sides.copy) == {"f": "user 2 3 run"}


def test_work_that_was_put_aside_during_an_undo_is_undone_by_the_next(sides):
    pair = sides.begin("echo a >f")
    sides.both(run="echo run >>f; echo run >g")
    pair.close()
    sides.user("cp f ../stash; echo a >f")
    assert [change.path for change in undoing.undo(pair, undoing.Wish()).changes] == ["g"]
    sides.user("cp ../stash f")
    undoing.undo(pair, undoing.Wish())
    assert held(sides.project) == {"f": "a"}


def test_a_mode_and_a_content_merge_and_the_file_gets_a_fresh_time(sides):
    sides.begin("echo a >f")
    sides.both("chmod +x f", "echo b >f; touch -t 200001010000 f")
    for side in (sides.project, sides.copy):
        assert (held(side), os.access(side / "f", os.X_OK)) == ({"f": "b"}, True)
    assert (sides.project / "f").stat().st_mtime > 1e9


def test_a_folder_that_stays_for_a_cache_does_not_come_back(sides):
    sides.begin("mkdir -p d/__pycache__; touch d/a.py d/__pycache__/a.pyc")
    sides.both(run="rm -r d")
    sides.both()
    assert (held(sides.project), os.listdir(sides.copy)) == ({"d/__pycache__/a.pyc": ""}, [])
    sides.both(run="mkdir d; echo new >d/b.py")
    assert held(sides.project)["d/b.py"] == "new"


@pytest.mark.parametrize("gone", ["project", "copy"])
def test_a_side_that_has_gone_is_not_carried_as_a_deletion(sides, gone):
    pair = sides.begin("echo a >f")
    getattr(sides, gone).rename(sides.copy.with_name("moved"))
    assert pair.exchange().paused
    assert held(sides.copy if gone == "project" else sides.project) == {"f": "a"}


def test_a_new_folder_at_a_removed_copys_path_is_no_work_of_the_last_run(sides):
    first = sides.begin("echo a >f")
    sides.user("rm -r ../copy; mkdir ../copy")
    sides.begin(run="second")
    assert (held(sides.project), held(sides.copy), first.waiting()) == ({"f": "a"}, {"f": "a"}, {})


@pytest.mark.parametrize("work", [edit("f", 1, "run"), "rm f"])
def test_a_save_just_before_the_swap_is_not_lost(sides, monkeypatch, work):
    pair, real = sides.begin("seq 3 >f"), swapping.rename_to_new

    def save_first(*arguments):
        monkeypatch.undo()
        was = (sides.project / "f").stat()
        sides.user(edit("f", 3, "U"))
        os.utime(sides.project / "f", ns=(was.st_atime_ns, was.st_mtime_ns))
        real(*arguments)

    monkeypatch.setattr(swapping, "rename_to_new", save_first)
    sides.run(work)
    assert pair.exchange().again
    assert held(sides.project) == {"f": "1 2 U"}
    pair.exchange((), ())
    assert held(sides.project) == {"f": "1 2 U" if work == "rm f" else "run 2 U"}


@needs_linux
def test_a_file_is_not_replaced_under_a_program_that_writes_it(sides):
    pair = sides.begin("seq 2 >f")
    with open(sides.project / "f", "a") as file:
        sides.both(run=edit("f", 1, "run"))
        assert pair.waiting() == {"f": "failed"}
        file.write("late\n")
    pair.exchange()
    assert held(sides.project) == held(sides.copy) == {"f": "run 2 late"}


def test_what_was_accepted_waits_again_after_the_undo_of_that_apply(sides):
    pair = sides.begin()
    sides.both(run="touch a .envrc")
    applying.apply(pair, applying.Wish([".envrc"]))
    undoing.undo(pair, undoing.Wish(moves=range(2, 3)))
    pair.exchange()
    assert (os.listdir(sides.project), pair.waiting()) == (["a"], {".envrc": "held"})


def test_diff_and_undo_have_only_the_runs_lines_and_take_a_range_of_moves(sides):
    pair = sides.begin("seq 2 >f")
    for number in (1, 2):
        sides.both(run=f"echo run{number} >>f")
        sides.both(f"echo user{number} >>f; touch own{number}")
    [(path, _, new)] = manifest.differences(sides.store, *pair.own_work(range(2, 3)))
    assert (path, sides.store.read(new.content)) == ("f", text("1 2 run1 user1 run2"))
    [(_, _, new)] = manifest.differences(sides.store, *pair.own_work())
    assert sides.store.read(new.content) == text("1 2 run1 run2")

    undoing.undo(pair, undoing.Wish(is_dry=True))
    assert held(sides.project)["f"] == "1 2 run1 user1 run2 user2"
    undoing.undo(pair, undoing.Wish(moves=range(1, 2)))
    assert held(sides.project)["f"] == "1 2 user1 run2 user2"
    undoing.undo(pair, undoing.Wish())
    pair.exchange()
    assert (
        held(sides.project) == held(sides.copy) == {"f": "1 2 user1 user2", "own1": "", "own2": ""}
    )
    undoing.redo(pair, undoing.Wish())
    assert held(sides.project)["f"] == "1 2 user1 run2 user2"


def test_an_undo_stops_at_a_line_of_the_runs_that_the_user_has_changed(sides):
    pair = sides.begin("seq 2 >f")
    sides.both(run=f"{edit('f', 1, 'run')}; touch new")
    sides.both(f"{edit('f', 1, 'user')}; echo more >>f")
    with pytest.raises(ConflictError) as refusal:
        undoing.undo(pair, undoing.Wish())
    assert (refusal.value.paths, held(sides.project).keys()) == (["f"], {"f", "new"})
    undoing.undo(pair, undoing.Wish(force=True))
    assert held(sides.project) == {"f": "1 2 more"}


def test_what_waits_and_later_edits_in_the_copy_outlast_the_next_run(sides):
    first = sides.begin("echo a >f", carries=False)
    sides.both(run="echo run >>f")
    first.close()
    sides.run("echo review >>f")
    sides.begin(run="second")
    assert held(sides.copy) == {"f": "a"}
    for _ in range(2):
        applying.apply(first, applying.Wish())
        assert held(sides.project) == {"f": "a run review"}
        undoing.undo(first, undoing.Wish())
        assert held(sides.project) == {"f": "a"}


@pytest.mark.slow
@any_of("first")
@pytest.mark.parametrize("first", [1, 21, 41])
def test_the_model_loses_nothing(first):
    for seed in range(first, first + 20):
        carry_model.play(seed)


def last_writer_wins(monkeypatch):
    real = files.settle
    monkeypatch.setattr(files, "settle", lambda *given, **_: real(*given[:4], force=True))


def nothing_is_looked_at(monkeypatch):
    monkeypatch.setattr(restore._LiveRestore, "_replace", restore._Restore._replace)
    monkeypatch.setattr(restore._Restore, "_check_unchanged", lambda *given: os.stat(Path()))


@pytest.mark.parametrize(
    "spoil", [last_writer_wins, pytest.param(nothing_is_looked_at, marks=pytest.mark.slow)]
)
def test_control_the_model_notices_a_carry_that_loses_work(monkeypatch, spoil):
    spoil(monkeypatch)
    with pytest.raises(carry_model.Lost, match=r"^lost from"):
        for seed in range(1, 2000):
            if seed % carry_model.ONE_IN_WITH_GIT:
                carry_model.play(seed)
