"""What the processes of a feed say to each other."""
