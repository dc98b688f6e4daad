"""What a run says of itself: one model, its file, its `Result`, and its words for a person."""
