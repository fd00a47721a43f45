"""JSON Lines files, and files that are one JSON array."""
