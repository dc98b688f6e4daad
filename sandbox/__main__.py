"""The `sandbox` command."""

import gc
import sys


def main() -> None:
    gc.disable()  # until a command has been loaded: imports make no garbage
    from sandbox.cli import quick
    from sandbox.cli.output import refuse

    try:
        if sys.argv[1:2] in (["run"], ["agent"]) and (parsed := quick.parse(sys.argv[2:])):
            from sandbox.cli.run import run

            run(*parsed, is_agent=sys.argv[1] == "agent")
        from sandbox.cli.app import main as parse_and_run

        parse_and_run()
    except ImportError as error:
        refuse(error)


if __name__ == "__main__":
    # `python -m` puts the working folder first on the path, and an earlier run could write there.
    if not sys.flags.safe_path:
        del sys.path[0]
    main()
