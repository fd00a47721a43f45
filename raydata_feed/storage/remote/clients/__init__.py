"""A client for each kind of store. It makes single requests; `Store` tries them again, and matches globs."""
