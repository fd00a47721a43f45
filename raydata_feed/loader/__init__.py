"""The trainer's side of a feed."""
