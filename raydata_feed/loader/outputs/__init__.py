"""The forms that a batch can take, one a module."""
