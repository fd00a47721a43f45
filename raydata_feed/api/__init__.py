"""The public calls, which the top-level package exports."""
