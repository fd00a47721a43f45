"""The cache that lasts from run to run."""
