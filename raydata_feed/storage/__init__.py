"""Paths to bytes: listing, the disk, object stores and compression."""
