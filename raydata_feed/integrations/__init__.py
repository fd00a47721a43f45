"""One module for each training framework. None is imported unless it is used."""
