"""The sources that run a user's code: a function that reads a file, a `Source`, or a sequence of items."""
