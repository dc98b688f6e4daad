"""The seccomp route: the run shares the host's network, and we make its connections."""
