"""Pure planning: the pipeline as written, its rewriting, windows, shuffle keys, steps and checkpoints."""
