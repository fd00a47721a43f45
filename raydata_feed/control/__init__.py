"""Planning, shuffling and coordinating, as plain classes that do not import Ray."""
