"""The namespace route: the run has a network of its own."""
