"""The readers, and the tasks that wait for them."""
