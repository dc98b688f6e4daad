"""The closing lines and `sandbox diff`. Git is the judge of a patch."""

import json
import random
import shutil
import subprocess

import jsonschema
import pytest

from sandbox.cli.github import feedback
from sandbox.records import messages
from support import ROOT
from support.marks import needs_linux
from support.projects import change, project, refused, succeed
from support.seals import outside
from support.terminals import Pty

NAMES = [
    "a",
    "b c",
    "é☃",
    'q"\\',
    "new\nline",
    "\x1b[2J",
    "-rf",
    "##[error]",
    "d/e",
    "d/f g",
    "t\t",
]
LINES = [
    b"a\n",
    b"b\n",
    b"c\r\n",
    b"\n",
    b"--- a\n",
    b"\\ x\n",
    b"\xe9\n",
    b"\f\n",
    b"@@ -1 +1 @@\n",
]
COMMANDING = [b"\x1b]0;title\x07\n", b"over\rwritten\n", b"::error::x\n", "\x9b2J\n".encode()]


def random_text(rng, start=()):
    lines = list(start) or rng.choices(LINES, k=rng.choice([0, 1, 40]))
    for _ in range(rng.randrange(4)):
        at = rng.randint(0, len(lines))
        new = rng.choices(LINES if rng.random() < 0.9 else COMMANDING, k=rng.randrange(3))
        lines[at : at + rng.randrange(3)] = new
    return lines


def write_random_pair(rng, old, new):
    for name in NAMES:
        lines = random_text(rng)
        for top, text in ((old, lines), (new, random_text(rng, lines))):
            (path := top / name).parent.mkdir(parents=True, exist_ok=True)
            if (kind := rng.random()) < 0.1:
                path.symlink_to(rng.choice(["a", "nowhere"]))
            elif kind < 0.85:
                path.write_bytes(b"".join(text) + rng.choice([b"", b"", b"end"]))
                path.chmod(rng.choice([0o644, 0o644, 0o755]))


def as_git_sees(top):
    return {
        path.relative_to(top): path.readlink()
        if path.is_symlink()
        else (path.read_bytes(), path.stat().st_mode & 0o100)
        for path in top.rglob("*")
        if path.is_symlink() or path.is_file()
    }


def test_git_applies_the_patch_of_random_edits_and_it_holds_no_command(cli):
    old, new, work = (cli.folder / name for name in ("old", "new", "work"))
    rng = random.Random(1)
    for number in range(60):
        write_random_pair(rng, old / str(number), new / str(number))
    (old / "swap").write_text("file\n")
    (new / "swap").mkdir()
    (new / "swap/inner").write_text("inner\n")
    shutil.copytree(old, work, symlinks=True)
    change(cli, "rm -r ./*; cp -a ../new/. .", cwd=work)
    patch = succeed(cli, "diff", cwd=work, text=False).out
    for text in (b"\x1b", b"\x07", b"over\r", b"\n ::error", b"##[", "\x9b".encode()):
        assert text not in patch
    was = as_git_sees(old)
    assert was != as_git_sees(new)
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch, cwd=old, check=True)
    assert as_git_sees(old) == as_git_sees(new)


@pytest.mark.slow
def test_the_run_is_summed_up_with_what_runs_later_first(cli):
    outside(
        project(cli),
        """echo '{"scripts": {"t": "a"}}' >package.json; cp package.json src
        git branch old; git branch back; mkdir build; git gc -q""",
    )
    script = """echo 3 >src/a; git commit -qam three; git commit -q --allow-empty -m four
        git update-ref -d refs/heads/old; git branch -f back HEAD~3; git branch new; rm .env
        echo '{"scripts": {"t": "b"}}' >package.json
        echo '{"scripts": {"t": "a"}, "version": "2"}' >src/package.json
        mkdir -p .github/workflows; echo on >.github/workflows/ci.yml
        touch build/1 build/2; printf 'a\\0' >binary; head -c 3000000 /dev/zero >huge; mkfifo pipe
        echo src/ >>.gitignore"""
    done = change(cli, script)
    assert done.said[:2] == [
        "sandbox: changed files that can run code later: .github/workflows/ci.yml, package.json",
        "sandbox: 6 files added, 4 files modified, 1 file deleted; 2 commits made; "
        "branch old deleted; branch back rewound; branch main moved; branch new created",
    ]
    jsonschema.validate(done.report, json.loads((ROOT / "docs/report.schema.json").read_text()))
    assert "2 commits made" in feedback.summary(done.report)
    assert "2 commits made" in succeed(cli, "show", done.report["id"]).out
    found = json.loads(succeed(cli, "diff", "--json").out)
    assert found["changes"] == done.report["changes"]
    assert [each["path"] for each in found["summed"]] == [".git", "build"]
    paths = {each.pop("path"): each for each in found["paths"]}
    assert paths["src/a"] == {
        "change": "modified",
        "lines_added": 1,
        "lines_deleted": 1,
        "note": None,
    }
    assert paths[".env"]["change"] == "deleted"
    notes = [paths[name]["note"].split(" of ")[0] for name in ("binary", "huge", "pipe")]
    assert notes == ["binary file", "large file", "special file"]
    stat = succeed(cli, "diff", "--stat", "build").out
    assert [line for line in stat.splitlines() if "build" in line] == [
        "added    build/1  (+0 -0)",
        "added    build/2  (+0 -0)",
    ]
    leaked = done.report | {"changes": done.report["changes"] | {"settled": False}}
    assert messages.change_lines(leaked)[1].startswith("UNSETTLED")


def test_a_run_that_changes_nothing_is_told(cli):
    done = change(project(cli), "touch b; git status >/dev/null")
    assert done.said == ["sandbox: the run exited with 0 and changed nothing"]
    assert succeed(cli, "diff").out == ""


@pytest.mark.slow
def test_a_wrecked_repository_does_not_stop_the_comparison(cli):
    outside(project(cli), "git gc -q")
    script = """cd .git; for f in objects/pack/* index packed-refs; do rm -f $f; echo junk >$f; done
        mkfifo refs/heads/pipe; ln -s /dev/zero refs/heads/zero
        printf '%040d' 1 >refs/heads/main"""
    assert "sandbox: branch main rewound" in change(cli, script).said
    succeed(cli, "undo")
    assert outside(cli, "git fsck 2>&1; git log -1 --format=%s") == "unpushed\n"


def test_on_a_terminal_it_is_coloured_and_paged_and_the_runs_text_stays_text(cli):
    change(cli, "printf 'a\\033[2Jb\\n' >$(printf 'c\\033]d')")
    cli.env |= {"PAGER": "sed s/^/paged:/", "TERM": "xterm"}
    cli.env.pop("NO_COLOR", None)
    terminal = Pty(cli)
    try:
        process = cli.popen("diff", **terminal.streams)
        terminal.wait_for(b"paged:\x1b[32m+a\\x1b[2Jb")
        assert process.wait() == 0
        assert b"\x1b]" not in terminal.shown
    finally:
        terminal.close()


@pytest.mark.slow
def test_a_patch_that_lacks_a_file_says_so_on_stderr(cli):
    change(project(cli), r"echo more >>b; printf '\0' >logo.png")
    assert "cannot carry the change to logo.png" in succeed(cli, "diff").err
    assert succeed(cli, "diff", "b").err == ""


@pytest.mark.slow
def test_a_run_cannot_narrow_its_diff_with_a_file_of_its_own_name(cli):
    done = change(project(cli), "echo bad >>b; echo harmless >job", "--name", "job")
    for verb in ("diff", "undo"):
        assert f"both a run and a path; write {done.report['id']}" in refused(cli, verb, "job")
    assert "+bad" in succeed(cli, "diff", done.report["id"]).out
    assert "+bad" not in succeed(cli, "diff", "./job").out
    namesakes = [succeed(cli, "run", "--detach", "--name", "job", "sleep", "20") for _ in range(2)]
    assert "both a run and a path" in refused(cli, "diff", "job")
    for each in namesakes:
        cli("kill", each.out.strip())


@pytest.mark.slow
@needs_linux
def test_names_that_are_not_utf8_are_shown_in_every_form(cli):
    outside(project(cli), r"printf 'skip\377/\n' >>.gitignore")
    script = r"""for name in 'new\377' 'skip\377' 'skip\376'; do
        mkdir "$(printf "$name")"; echo x >"$(printf "$name/f\\375")"; done"""
    run_id = change(cli, script).report["id"]
    listed = json.loads(succeed(cli, "diff", "--json").out)
    assert [each["path"] for each in listed["paths"]] == [r"new\xff/f\xfd", r"skip\xfe/f\xfd"]
    assert [each["path"] for each in listed["summed"]] == [r"skip\xff"]
    assert r"new\xff/f\xfd" in succeed(cli, "diff", "--stat").out
    assert r'"b/new\377/f\375"' in (text := succeed(cli, "diff").out)
    program = (
        "from sandbox.library import changes; import sys; print(changes.diff(sys.argv[1], []))"
    )
    assert cli.python(program, run_id).out == text + "\n"


MEMORY = """import sys, tracemalloc
from sandbox.features.changes import patch
from sandbox.client import review
with review.opened_store() as store:
    tracemalloc.start()
    found = review.diff(store, review.find(store, None), [], ".", lambda words: None)
    lines = sum(1 for _ in patch.lines(store, found.changes, found.overview, True))
    print(lines, tracemalloc.get_traced_memory()[1])"""


@pytest.mark.slow
def test_a_diff_does_not_hold_all_its_paths(cli):
    outside(cli, "for n in $(seq 30); do mkdir -p a/$n; (cd a/$n; seq 100 | xargs touch); done")
    change(cli, "mv a b")
    lines, peak = map(int, cli.python(MEMORY).out.split())
    assert lines == 3 * 6000
    assert peak < 1_500_000
    assert len(json.loads(succeed(cli, "diff", "--json").out)["paths"]) == 6000
