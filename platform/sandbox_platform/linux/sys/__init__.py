"""Thin wrappers of Linux's calls and of its own file systems. They decide nothing."""
