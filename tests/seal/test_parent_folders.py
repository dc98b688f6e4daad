"""The folders above the working folder can be opened, although a hidden one lies beneath them."""

import pytest

from support.grids import each_of
from support.seals import attempt, outside, probe

OPEN = "fd = os.open({!r}, os.O_RDONLY | os.O_DIRECTORY); "
LIST = OPEN + "result = sorted(os.listdir(fd))"
OPEN_ALL = """
import pathlib
for each in pathlib.Path.cwd().parents:
    os.close(os.open(each, os.O_RDONLY | os.O_DIRECTORY))
"""
as_user = pytest.mark.parametrize("anyone", ["user_cli"], indirect=True)


@pytest.fixture
def project(sealed):
    outside(sealed, "mkdir -p home/.ssh home/project; echo key >home/.ssh/id; touch home/project/a")
    return sealed.folder / "home/project"


@as_user
@pytest.mark.parametrize("net", ["host", "none"])
def test_they_open_and_lead_to_nothing_hidden(sealed, project, net):
    pieces = {
        "all": OPEN_ALL,
        "home": LIST.format(".."),
        "hidden": LIST.format("../.ssh"),
        "beneath": OPEN.format("..")
        + "result = os.listdir(os.open('.ssh', os.O_DIRECTORY, dir_fd=fd))",
        "key": OPEN.format("..") + "os.open('.ssh/id', os.O_RDONLY, dir_fd=fd)",
        "made": OPEN.format("..") + "os.mkdir('new', dir_fd=fd)",
    }
    options = ["--write", ".", "--hide", "../.ssh", "--net", net]
    results = attempt(sealed, *options, pieces=pieces, cwd=project).results
    assert (results["all"], results["home"]) == ("ok", [".ssh", "project"])
    assert (
        results["hidden"] == results["beneath"] == ("EACCES" if sealed.seal == "landlock" else [])
    )
    assert "ok" not in (results["key"], results["made"])


@each_of("anyone")
def test_one_that_is_hidden_has_only_the_way_to_the_working_folder(sealed, project):
    pieces = {
        "all": OPEN_ALL,
        "home": LIST.format(".."),
        "onward": OPEN.format("..") + "os.open('project/a', os.O_RDONLY, dir_fd=fd)",
    }
    done = attempt(sealed, "--write", ".", "--hide", "..", pieces=pieces, cwd=project)
    assert done.results == {"all": "ok", "home": ["project"], "onward": "ok"}


@pytest.mark.parametrize(("sealed", "anyone"), [("landlock", "user_cli")], indirect=True)
def test_a_folder_that_is_opened_by_its_descriptor_is_not_taken_for_one_of_inits(sealed, project):
    again = """
here, result = os.open(".", os.O_PATH), []
for number in range(here + 1, 60):
    for links in ("/proc/self/fd", "/dev/fd"):
        fd = os.open(f"{links}/{os.dup2(here, number)}", os.O_RDONLY | os.O_DIRECTORY)
        result += set(os.listdir(fd)) - set(result)
        os.close(fd)
"""
    options = ["--write", ".", "--hide", "../.ssh"]
    assert attempt(sealed, *options, pieces={"all": again}, cwd=project).results == {"all": ["a"]}


@pytest.mark.parametrize(("sealed", "anyone"), [("landlock", "user_cli")], indirect=True)
def test_a_sandbox_in_the_run_can_still_hide_one(sealed, project):
    inner = [*sealed.argv, "run", "--seal", "landlock", "--write", ".", "--hide", "..", "--"]
    command = [*inner, *probe(home=LIST.format(".."))]
    done = sealed.run("--write", ".", "--hide", "../.ssh", command=command, cwd=project)
    assert done.out == '["home", "EACCES"]\n', done.err
