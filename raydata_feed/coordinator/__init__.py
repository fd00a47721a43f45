"""What runs on the coordinator's event loop. It handles counts and references, never rows."""
