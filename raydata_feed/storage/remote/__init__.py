"""Object stores, and other file systems that pyarrow reaches."""
