"""How a command is to be run: the options, and the files and profiles that they come from."""

from sandbox.policy.options import OPTIONS, Policy

__all__ = ["OPTIONS", "Policy"]

Policy.__module__ = __name__  # the name under which every release pickles it
