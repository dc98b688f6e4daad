"""The commands, as click sees them."""

from __future__ import annotations

import errno
import importlib
import sys
from typing import Any

import click

from sandbox import __version__
from sandbox.cli.refusal import refuse
from sandbox.errors import SandboxError
from sandbox.policy.options import OPTIONS, Option
from sandbox.report.model import EXIT_FAILED

_WRITE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)
# Command -> the module that defines it under that name. Each is imported only when wanted.
_COMMANDS = {
    "run": __name__,
    **dict.fromkeys(("ps", "tree", "show", "kill", "gc"), "sandbox.cli.runs"),
    "doctor": "sandbox.cli.doctor",
    "audit": "sandbox.cli.audit",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(_COMMANDS[cmd_name]), cmd_name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="%(prog)s %(version)s")
def cli() -> None:
    """Run a command, end its whole process tree at the deadline, and prove that it is gone.

    \b
    Examples:
      sandbox run --timeout 10m -- make test
      sandbox run --profile codex --timeout 30m -- codex exec "fix the tests"
      sandbox ps
      sandbox doctor
    """


def _as_click_option(option: Option[Any]) -> click.Option:
    def complete(ctx: click.Context, param: click.Parameter, start: str) -> list[Any]:
        from click.shell_completion import CompletionItem

        if option.metavar in ("FILE", "PATH"):
            return [CompletionItem(start, type="file")]
        from sandbox.policy import profiles

        choices = profiles.names() if option.name == "profile" else option.choices()
        return [choice for choice in choices if choice.startswith(start)]

    if option.metavar is None:
        return click.Option([option.flag], is_flag=True, help=option.help)
    return click.Option(
        [option.flag],
        metavar=option.metavar,
        multiple=option.is_list,
        help=option.help,
        shell_complete=complete,
    )


@click.command(
    context_settings={"allow_interspersed_args": False},
    params=[_as_click_option(option) for option in OPTIONS.values()],
)
@click.option("--dry-run", is_flag=True, help="Show the policy and how it would be enforced here.")
@click.argument("command", nargs=-1, metavar="[--] COMMAND [ARG...]")
def run(command: tuple[str, ...], dry_run: bool, **values: object) -> None:
    """Run COMMAND, and leave nothing of it behind.

    \b
    Examples:
      sandbox run --timeout 10m --report run.json -- ./agent.sh
      sandbox run --idle-timeout 5m --done-when '"type":"result"' -- ./agent.sh
      sandbox run --write . --hide ~/.ssh --allow-host api.example.com -- ./agent.sh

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
    options = {name: value for name, value in values.items() if value not in (None, False, ())}
    if dry_run:
        from sandbox.cli.dry_run import dry_run as show

        show(options, command)
    else:
        from sandbox.cli.run import run as start

        start(options, command)


def main() -> None:
    """Every mistake exits 125, which click's own 1 and 2 could be confused with a command's."""
    try:
        sys.exit(cli.main(prog_name="sandbox", standalone_mode=False))
    except click.UsageError as error:
        if error.ctx and error.ctx.parent is None and len(sys.argv) == 1:
            click.echo(error.ctx.get_help(), err=True)
            sys.exit(EXIT_FAILED)
        where = error.ctx.command_path if error.ctx else "sandbox"
        refuse(f"{error.format_message()} See `{where} --help`.")
    except OSError as error:
        is_stdout = error.errno in _WRITE_ERRORS and not error.filename  # others are caught sooner
        refuse(f"cannot write to stdout: {error.strerror}" if is_stdout else error)
    except (click.ClickException, SandboxError) as error:
        refuse(error)
    except click.Abort:
        sys.exit(130)
