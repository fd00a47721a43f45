"""Local mode: the whole feed on one machine, without Ray."""
