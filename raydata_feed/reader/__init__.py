"""What runs on readers."""
