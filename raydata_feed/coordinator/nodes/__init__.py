"""The nodes of a running pipeline, each of which gives chunks in order."""
