"""A seal is planned in the keeper as named steps, and the one that fails is named."""

import os

from support.grids import each_of
from support.seals import WITHOUT_MOUNTS, shell


def test_a_rule_that_cannot_be_mounted_is_named_and_wins_no_weaker_seal(mounted):
    path = f"/proc/{os.getpid()}"  # the keeper finds it, but the run has another /proc
    done = shell(mounted, "--seal", "auto", "--read", path, script="echo started")
    assert (done.returncode, done.out) == (125, "")
    assert f"cannot apply the rule for {path}: No such file or directory" in done.err


def test_a_step_that_the_host_refuses_is_named_and_the_next_seal_is_tried(mounted):
    mounted.argv = [*WITHOUT_MOUNTS, *mounted.argv]
    report = shell(mounted, "--seal", "auto", script="true").report
    [reason] = [each["reason"] for each in report["passed_over"] if each["name"] == "namespaces"]
    assert "cannot detach from the host's mounts" in reason
    assert report["seal"] != "namespaces"


@each_of("anyone")
def test_a_rule_beneath_proc_leaves_the_command_its_own_entry(sealed):
    rules = ("--write", ".", "--hide", "/proc/cpuinfo")
    done = shell(sealed, *rules, script="exec head -c 5 /proc/self/status")
    assert done.out == "Name:"
