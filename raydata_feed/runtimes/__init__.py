"""The two places where a feed runs: threads of this process, or Ray actors."""
