"""Stages: what a pipeline does to rows."""
