"""Files of token ids, as windows or as documents."""
