"""The tasks that the coordinator sends to readers, one kind a file."""
