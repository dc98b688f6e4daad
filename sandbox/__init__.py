"""Run a command, end its whole process tree at the deadline, and prove that it is gone."""
