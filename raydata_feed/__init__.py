"""Feeds training jobs from files in place, in one reproducible order."""
