"""`--hide` in the real folder of a repository."""
