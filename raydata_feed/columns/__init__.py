"""Arrow columns: their sizes, and their conversion to and from numpy and Python."""
