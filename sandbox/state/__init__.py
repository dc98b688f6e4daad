"""The state folder, in which every run leaves a record."""
