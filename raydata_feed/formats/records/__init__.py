"""Finds the boundaries of records that follow each other in a file."""
