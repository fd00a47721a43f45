"""Checkpoints that release 0.2.0 wrote, the rows that followed them, and the pipelines that they belong to."""
