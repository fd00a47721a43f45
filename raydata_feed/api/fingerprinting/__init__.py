"""Digests of sources, stages and the code in them, which tell whether a named cache still holds their rows."""
