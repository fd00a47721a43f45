"""CSV and TSV files.

`framing` says where records lie, `layout` and `likeness` what a file's first lines mean, `headers` how files may
differ, and `quoting` whether quotes can be trusted. `columns` describes a column; `sampling` gathers its texts, from
which `inference` and `spelling` work out its type. `decoding` turns records into rows, and `source` joins them all.
"""
