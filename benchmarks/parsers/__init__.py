"""Our own parsers beside the best library for each: their speed on one thread, and what they make of hard files."""
