"""Object stores, web servers, the Hugging Face Hub, and the file systems of pyarrow and fsspec."""
