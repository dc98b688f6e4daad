"""The kernel's backends, which find a run's processes, end them, and prove them gone."""
