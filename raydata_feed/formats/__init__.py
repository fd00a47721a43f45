"""Formats turn blocks of shards into rows. They know nothing of epochs, windows or actors."""
