"""A mechanism that is passed over has its reason in the report, and passing trouble is told."""

import json

import pytest

from support.marks import needs_linux
from support.schema import validate
from support.seals import seal_with

pytestmark = needs_linux
ORDER = {
    "backend": ["systemd", "cgroup", "subreaper", "session"],
    "seal": ["namespaces", "landlock", "off"],
}


@pytest.mark.smoke
def test_each_stronger_one_is_listed_and_what_the_host_lacks_is_no_notice(user_cli):
    report = user_cli.run(command=["true"]).report
    validate(report)
    for kind, names in ORDER.items():
        entries = [each for each in report["passed_over"] if each["kind"] == kind]
        assert [each["name"] for each in entries] == names[: names.index(report[kind])]
        assert all(each["reason"] and not each["passing"] for each in entries)
    assert not any("weaker" in text for text in report["notices"])
    shown = user_cli("show", report["id"]).out + user_cli("run", "--dry-run").out
    assert all(shown.count(each["reason"]) == 2 for each in report["passed_over"])


@pytest.mark.parametrize("kind", ["pid", "mnt"])
def test_a_quota_of_namespaces_gets_a_notice_which_strict_refuses(as_root, cli, kind):
    seal_with(seal_with(cli, "landlock"), "namespaces").options.clear()
    # The quota is that of a user namespace made here, not the host's.
    script = f'echo 0 > /proc/sys/user/max_{kind}_namespaces && exec "$@"'
    cli.argv = ["unshare", "--map-root-user", "sh", "-c", script, "sh", *cli.argv]
    done = cli.run("--backend", "subreaper", command=["true"])
    assert (done.returncode, done.report["seal"]) == (0, "landlock"), done.err
    assert "notice: the run has the weaker landlock seal" in done.err
    entry = done.report["passed_over"][0]
    assert (entry["name"], entry["errno"], entry["passing"]) == ("namespaces", "ENOSPC", True)
    done = cli.run("--backend", "subreaper", "--strict", command=["true"])
    assert done.returncode == 125 and "weaker landlock seal" in done.err
    (check,) = [
        each
        for each in json.loads(cli("doctor", "--json").out)
        if (each["kind"], each["name"]) == ("seal", "namespaces")
    ]
    assert (check["detail"], check["fix"]) == (entry["reason"], entry["fix"])


def test_a_cause_is_not_read_from_the_words_of_a_path(cli):
    """Landlock cannot enforce this rule, and says so with the path."""
    seal_with(cli, "landlock")
    (cli.folder / "Too many open files").mkdir()
    done = cli.run("--write", ".", "--read", "Too many open files", command=["true"])
    assert done.returncode == 125 and "ran out of resources" not in done.err
