"""How a command is to be run: the options, and the files and profiles that they come from."""

from sandbox.policy.options import OPTIONS, Policy

__all__ = ["OPTIONS", "Policy"]
