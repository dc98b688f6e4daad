"""What a run has changed on the disk."""
