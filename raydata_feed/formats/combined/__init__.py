"""Sources that are made of other sources, their members: one after the other, or side by side."""
