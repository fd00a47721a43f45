"""Ray mode: the feed as actors."""
