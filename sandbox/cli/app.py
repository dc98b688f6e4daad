"""The commands, as click sees them."""

from __future__ import annotations

import errno
import gc
import importlib
import os
import sys
from typing import Any

import click

from sandbox import __version__
from sandbox.cli import quick
from sandbox.cli.display import complete_run, json_option
from sandbox.cli.help_groups import AgentHelp, GroupedHelp
from sandbox.cli.output import refuse
from sandbox.errors import SandboxError
from sandbox.policy.options import COMMAND_OPTIONS, OPTIONS, SIGN_IN_OPTIONS, Option, suggest
from sandbox.records.model import EXIT_FAILED
from sandbox.text import quoted

_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)
# Command -> the module that defines it, as `NAME` or `NAME_`. Each is imported only when wanted.
_COMMANDS = {
    **dict.fromkeys(("run", "agent", "login", "open", "exec"), __name__),
    "logs": "sandbox.cli.logs",
    "steps": "sandbox.cli.steps",
    **dict.fromkeys(("ps", "tree", "show"), "sandbox.cli.listing"),
    **dict.fromkeys(("wait", "kill", "gc"), "sandbox.cli.ending"),
    "profiles": "sandbox.cli.profiles",
    "allow": "sandbox.cli.allow",
    "publish": "sandbox.cli.publish",
    **dict.fromkeys(("diff", "undo"), "sandbox.cli.changes"),
    "bisect": "sandbox.cli.bisect",
    **dict.fromkeys(("apply", "discard"), "sandbox.cli.copies"),
    "trust": "sandbox.cli.trust",
    "image": "sandbox.cli.images",
    "why": "sandbox.cli.why",
    "doctor": "sandbox.cli.doctor",
    "audit": "sandbox.cli.audit",
}
_EXEC_HELP = {
    "grace": "Time between the first signal and KILL. Default: the sandbox's.",
    "signal": "The first signal, sent to all of COMMAND's tree. Default: the sandbox's.",
    "name": "A name for its report, by which the library's end_all can spare it.",
}
_GUESSED_COMMANDS = {
    "close": "`sandbox kill RUN` ends an opened sandbox",
    "stop": "`sandbox kill RUN` ends a run",
    "redo": "`sandbox undo --redo` takes back an undo",
    "logout": "the agent's own command ends its sign-in, as in `sandbox agent claude auth logout`",
    "help": "`sandbox --help` lists the commands, and `sandbox COMMAND --help` explains one",
}
_FOR_GNU_TIMEOUTS = {
    **dict.fromkeys(("-k", "--kill-after"), "--grace sets the time before KILL"),
    "-s": "--signal names the first signal",
    "--preserve-status": "the command's own status is in the file of --report",
    "--foreground": "the command gets a terminal without it",
}


def _no_such_command(word: str) -> str:
    from sandbox.policy import profiles

    if word in _GUESSED_COMMANDS:
        return f"there is no `sandbox {word}`; {_GUESSED_COMMANDS[word]}"
    if word in profiles.agents():
        return f"there is no `sandbox {word}`; `sandbox agent {word}` runs that agent"
    return (
        f"there is no command {quoted(word)}{suggest(word, _COMMANDS) or '.'} "
        "`sandbox --help` lists them, and `sandbox run PROGRAM` runs a program"
    )


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            if not (ctx.resilient_parsing or cmd_name.startswith("-")):
                refuse(_no_such_command(cmd_name))
            return None
        names = vars(importlib.import_module(_COMMANDS[cmd_name]))
        gc.freeze()  # no collection need look at what is loaded, nor need those at the exit
        gc.enable()
        command: click.Command = names.get(f"{cmd_name}_") or names[cmd_name]
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(prog)s %(version)s")
def cli() -> None:
    """Run a command, end its whole process tree at the deadline, and prove that it is gone.

    \b
    Examples:
      sandbox run --timeout 10m -- make test
      sandbox agent claude -p "fix the tests"
      RUN=$(sandbox open --write .); sandbox exec $RUN make; sandbox kill $RUN
      sandbox ps
      sandbox doctor
    """


def _as_click_option(option: Option[Any], for_exec: bool = False) -> click.Option:
    """`exec` knows the sandbox's own options too, so that its refusal can say where they belong."""
    hidden = for_exec and option.name not in COMMAND_OPTIONS
    help = option.help
    if for_exec:
        help = _EXEC_HELP.get(option.name, help.replace("the run", "COMMAND's tree"))

    def complete(ctx: click.Context, param: click.Parameter, start: str) -> list[Any]:
        from click.shell_completion import CompletionItem

        if option.metavar in ("FILE", "PATH"):
            return [CompletionItem(start, type="file")]
        from sandbox.policy import profiles

        choices = option.choices()
        if option.name == "profile":
            choices = [*profiles.names(), *filter(str.isprintable, profiles.own_files(os.environ))]
        return [choice for choice in choices if choice.startswith(start)]

    if option.name == "ask":
        return click.Option([f"{option.flag}/--no-ask"], default=None, help=help, hidden=hidden)
    if option.metavar is None:
        return click.Option([option.flag], is_flag=True, help=help, hidden=hidden)
    return click.Option(
        [option.flag],
        metavar=option.metavar,
        multiple=option.is_list,
        help=help,
        hidden=hidden,
        shell_complete=complete,
    )


def run_options() -> list[click.Parameter]:
    return [_as_click_option(option) for option in OPTIONS.values()]


def given_options(values: dict[str, object]) -> dict[str, object]:
    given = {name: value for name, value in values.items() if value not in (None, False, ())}
    return given | {"ask": False} if values.get("ask") is False else given


@click.command(
    cls=GroupedHelp,
    context_settings={"allow_interspersed_args": False},
    params=run_options(),
)
@click.option("--detach", is_flag=True, help="Print the run's id, and leave it in the background.")
@click.option("--dry-run", is_flag=True, help="Show the policy and how it would be enforced here.")
@click.argument("command", nargs=-1, metavar="[--] COMMAND [ARG...]")
def run(command: tuple[str, ...], detach: bool, dry_run: bool, **values: object) -> None:
    """Run COMMAND, and leave nothing of it behind.

    \b
    Examples:
      sandbox run --timeout 10m --report run.json -- ./agent.sh
      sandbox run --idle-timeout 5m --done-when '"type":"result"' -- ./agent.sh
      sandbox run --write . --hide ~/.ssh --allow-host api.example.com -- ./agent.sh
      sandbox run --detach --name nightly -- ./agent.sh

    \b
    Exit codes:
      the command's own, or 128+N   it ended by itself, and the tree is gone
      124   deadline or idle timeout, and the tree is gone
      123   a limit ended it, and the tree is gone
      122   leaked: processes survived
      121   could not verify that the tree is gone
      125   sandbox refused or failed
      126, 127   COMMAND cannot be executed, or was not found
    """
    options = given_options(values)
    if dry_run:
        from sandbox.cli.dry_run import dry_run as show

        show(options, command, detach)
    elif detach:
        from sandbox.cli.detach import detach as start_detached

        start_detached(options, command)
    else:
        from sandbox.cli.run import run as start

        start(options, command)


@click.command(
    cls=AgentHelp,
    context_settings={"allow_interspersed_args": False},
    params=[
        *(each for each in run.params if isinstance(each, click.Option)),
        click.Argument(["command"], nargs=-1, metavar="[--] PROGRAM [ARG...]"),
    ],
)
@click.pass_context
def agent(context: click.Context, /, command: tuple[str, ...], **values: object) -> None:
    """Run an agent, with a private home and a work copy.

    It is `sandbox run` with PROGRAM's profile and the profile `unattended`. The agent can reach
    its model, and your home is out of its sight. It works in a copy of the project, and changes
    are carried both ways. `sandbox diff` shows its work, and `sandbox undo` takes it back.

    \b
    Examples:
      sandbox agent claude -p "fix the tests"
      sandbox agent --timeout 30m --profile npm codex exec "upgrade the linter"
      sandbox agent npx @google/gemini-cli -p "fix the tests"
    """
    from sandbox.cli.run import as_agent

    policy = {name: value for name, value in given_options(values).items() if name in OPTIONS}
    options, words = as_agent(policy, command)
    context.invoke(run, **{**values, **options, "command": tuple(words)})


@click.command(
    context_settings={"allow_interspersed_args": False},
    params=[_as_click_option(OPTIONS[name]) for name in ("profile", *SIGN_IN_OPTIONS)],
)
@click.argument("command", nargs=-1, metavar="AGENT [ARG...]")
def login(command: tuple[str, ...], **values: object) -> None:
    """Sign an agent in, inside the sandbox.

    It runs the agent's own sign-in, with any ARG. Later runs that have no API key share that
    sign-in. Your login outside the sandbox is neither used nor changed.

    \b
    Examples:
      sandbox login claude
      sandbox login claude --sso
    """
    from sandbox.cli.login import log_in

    sys.exit(log_in(given_options(values), command))


@click.command("open", cls=GroupedHelp, params=run_options())
@json_option
@click.argument("command", nargs=-1, metavar="")
def open_(command: tuple[str, ...], as_json: bool, **values: object) -> None:
    """Open a sandbox for `sandbox exec`, and print its id.

    It stays open until `sandbox kill` or its --timeout, which is one day by default.

    \b
    Examples:
      RUN=$(sandbox open --write . --net none --timeout 1h)
      sandbox exec $RUN sh -c './server &'
      sandbox exec $RUN --timeout 5m pytest
      sandbox kill $RUN
    """
    from sandbox.cli.detach import detach

    if command:
        refuse(f"`open` takes no command; give {quoted(command[0])} to `exec`, or `run --detach`")
    detach(given_options(values), None, as_json)


class _OptionsAroundRun(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        from sandbox.records.choosing import names_a_run

        # Completion offers runs for the first word, whatever that is so far.
        is_run = (lambda word, is_after_dashes: True) if ctx.resilient_parsing else names_a_run
        options, ctx.meta["run"], rest = quick.split_exec(args, is_run)
        rest = [ctx.meta["run"], *rest] if ctx.meta["run"] is not None else rest
        if "--detach" in options and not ctx.resilient_parsing:
            refuse("`exec` has no --detach; what a command leaves stays, as in: sh -c 'server &'")
        return super().parse_args(ctx, [*options, "--", *rest] if rest else options)


@click.command(
    "exec",
    cls=_OptionsAroundRun,
    params=[_as_click_option(option, for_exec=True) for option in OPTIONS.values()],
)
@click.option("--cwd", metavar="PATH", help="Start here. Default: the sandbox's folder.")
@click.option("--no-keep", is_flag=True, help="End what COMMAND leaves running when it exits.")
@click.argument("wanted", metavar="[RUN]", required=False, shell_complete=complete_run)
@click.argument("command", nargs=-1, metavar="[--] COMMAND [ARG...]")
def exec_(
    wanted: str | None, command: tuple[str, ...], cwd: str | None, no_keep: bool, **values: object
) -> None:
    """Run COMMAND in a live agent's sandbox, or an opened one.

    What it leaves running stays until the sandbox ends. A timeout or a signal ends its whole tree,
    and no other command's. The exit codes are those of `sandbox run`. RUN may be left out if this
    project has one live run; put -- before a COMMAND that only the sandbox has.

    \b
    Examples:
      sandbox exec bash
      sandbox exec $RUN --timeout 5m --no-keep -- make test
    """
    from sandbox.cli.execute import execute

    if wanted is not None and click.get_current_context().meta["run"] is None:
        command, wanted = (wanted, *command), None
    if not command:
        refuse("no command given; write sandbox exec RUN ls, or sandbox exec -- ls")
    execute(wanted, given_options(values), command, cwd, keeps=not no_keep)


def main() -> None:
    """Every mistake exits 125, which click's own 1 and 2 could be confused with a command's."""
    try:
        sys.exit(cli.main(prog_name="sandbox", standalone_mode=False))
    except click.UsageError as error:
        if error.ctx and error.ctx.parent is None and len(sys.argv) == 1:
            click.echo(error.ctx.get_help(), err=True)
            sys.exit(EXIT_FAILED)
        where = error.ctx.command_path if error.ctx else "sandbox"
        wrong = error.option_name if isinstance(error, click.NoSuchOption) else ""
        if where == "sandbox run" and wrong in _FOR_GNU_TIMEOUTS:
            refuse(f"{wrong} is an option of GNU timeout; here {_FOR_GNU_TIMEOUTS[wrong]}")
        refuse(f"{error.format_message()} See `{where} --help`.")
    except OSError as error:
        is_stdout = error.errno in _WRITE_ERRORS and not error.filename  # others are caught sooner
        refuse(f"cannot write to stdout: {error.strerror}" if is_stdout else error)
    except (click.ClickException, SandboxError) as error:
        refuse(error)
    except click.Abort:
        sys.exit(130)
