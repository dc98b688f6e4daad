"""An undo keeps what the run only moved into the folder, and removes what merely looks old."""

import json

import pytest

from sandbox.features.changes.moved_in import MOST_LISTED
from support.copies import apply, in_copy
from support.grids import any_of, each_of
from support.projects import change, succeed
from support.seals import SEALS, at_home, outside, seal_with

DATA = """mkdir -p {0}/set/empty; cd {0}
for name in moved edited over copied linked packed set/inner; do echo precious $name >$name; done
touch -d '3 days ago' *; tar cf archive.tar packed; rm packed"""
# A new file is kept if one of its name leaves /tmp meanwhile, so this one has a random name.
MOVES = """mv {0}/moved {0}/set .; mv {0}/over config; echo new >$(mktemp -u new.XXXXXXXXXX)
cp -p {0}/copied .; tar xf {0}/archive.tar; mv own renamed; echo more >>renamed"""


@pytest.fixture(params=SEALS)
def user(request, user_cli):
    cli = seal_with(at_home(user_cli), request.param)
    outside(cli, "mkdir p; echo config >p/config; echo own >p/own")
    return cli


def texts(folder):
    files = (each for each in folder.rglob("*") if each.is_file())
    found = {str(each.relative_to(folder)): each for each in files}
    return {path: each.read_text().strip() for path, each in found.items() if "data/" not in path}


KEPT = {
    "config": "config",
    "own": "own",
    "config.moved-in": "precious over",
    "moved": "precious moved",
    "set/inner": "precious set/inner",
}


@each_of("user")
@pytest.mark.parametrize(
    ("source", "option"), [("data", "--checkpoint-skip"), ("../data", "--write")]
)
def test_moved_files_stay_and_copies_go(user, source, option):
    project = user.folder / "p"
    outside(user, "cd p; " + DATA.format(source))
    script = MOVES.format(source) + f"; mv {source}/edited .; echo more >>edited"
    change(user, script, option, source, cwd=project)
    left, kept = texts(project), KEPT | {"edited": "precious edited\nmore"}
    for _ in range(2):
        said = json.loads(succeed(user, "undo", "--json", cwd=project).out)
        assert texts(project) == kept
        assert set(said["not_stored"]) == kept.keys() - {"config", "own"}
        assert (project / "set/empty").is_dir()
        succeed(user, "undo", "--redo", cwd=project)
        assert texts(project) == left


@each_of("user")
@pytest.mark.parametrize("hides", [False, True])
def test_a_run_with_no_write_rule_may_move_a_file_from_anywhere(user, hides):
    outside(user, DATA.format("data"))
    if hides and user.seal == "namespaces":  # which then mounts the project by itself
        options, script = ["--hide", "own"], MOVES.format("../data").partition("; mv own")[0]
    else:
        options, script = [], MOVES.format("../data") + "; ln ../data/linked ."
    done = user.run("--checkpoint", *options, command=["sh", "-ec", script], cwd=user.folder / "p")
    assert done.returncode == 0, done.err
    succeed(user, "undo", cwd=user.folder / "p")
    assert texts(user.folder / "p") == KEPT


@pytest.mark.slow
@any_of("user")
def test_the_undo_of_an_apply_keeps_them_too(user):
    outside(user, DATA.format("data"))
    data, project = user.folder / "data", user.folder / "p"
    apply(user, run := in_copy(user, MOVES.format(data), "--write", data, cwd=project))
    succeed(user, "undo", run.id)
    assert texts(project) == KEPT


@any_of("user")
def test_so_does_an_open_sandboxs_restore(user):
    outside(user, DATA.format("data"))
    program = """import sandbox, sys
with sandbox.Sandbox(cwd="p", write=sys.argv[3:], checkpoint=True, seal=sys.argv[2]) as box:
    point = box.checkpoint()
    box.run(["sh", "-ec", sys.argv[1]], check=True)
    box.restore(point)"""
    places = user.folder / "p", user.folder / "data"
    done = user.python(program, MOVES.format("../data"), user.seal, *places)
    assert done.returncode == 0, done.err
    assert texts(user.folder / "p") == KEPT


@pytest.mark.slow
def test_a_file_from_a_place_too_large_to_list_stays(user_cli):
    cli = seal_with(at_home(user_cli), SEALS[0])
    outside(cli, f"mkdir p; {DATA.format('data/deep')}; cd ..; seq {MOST_LISTED} | xargs touch")
    script = "mv ../data/deep/moved .; cp -p ../data/deep/copied .; echo new >new"
    change(cli, script, "--write", "../data", cwd=cli.folder / "p")
    succeed(cli, "undo", cwd=cli.folder / "p")
    assert texts(cli.folder / "p") == {"moved": "precious moved"}


@each_of("user")
@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("data", ["--write", ".", "--checkpoint-skip", "data"]),
        ("../data", ["--write", ".", "--write", "../data"]),
        ("../data", []),
    ],
)
def test_they_stay_after_an_editor_has_replaced_them(user, source, options):
    project = user.folder / "p"
    outside(user, f"cd p; {DATA.format(source)}; echo precious config >config")
    script, kept = f"mv {source}/set .; sed -i s/inner/new/ set/inner", {}
    if options:  # without them, nothing is known of a single file's source
        script += f"; mv {source}/edited {source}/config .; sed -i s/precious/dear/ edited config"
        kept = {"edited": "dear edited", "config.moved-in": "dear config"}
    done = user.run("--checkpoint", *options, command=["sh", "-ec", script], cwd=project)
    assert done.returncode == 0, done.err
    succeed(user, "undo", cwd=project)
    kept |= {"config": "config", "own": "own", "set/inner": "precious set/new"}
    assert texts(project) == kept


def test_the_names_in_a_deleted_tree_keep_nothing(user):
    project = user.folder / "p"
    outside(user, "mkdir -p p/data/package; cd p/data/package; touch config index.js")
    script = "rm -r data; echo new >index.js; sed -i s/config/new/ config"
    change(user, script, "--checkpoint-skip", "data", cwd=project)
    succeed(user, "undo", cwd=project)
    assert texts(project) == {"config": "config", "own": "own"}


@any_of("user")
def test_a_file_that_was_renamed_within_the_folder_is_not_taken_for_its_namesake(user):
    project = user.folder / "p"
    outside(user, "mkdir data; echo other >data/renamed")
    script = "rm ../data/renamed; mv own renamed; echo more >>renamed"
    change(user, script, "--write", "../data", cwd=project)
    succeed(user, "undo", cwd=project)
    assert texts(project) == {"config": "config", "own": "own"}
