"""Linux: cgroups, systemd scopes, subreapers, namespaces, Landlock and seccomp."""
