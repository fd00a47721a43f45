"""CSV and TSV files.

`framing` says where records lie, `layout` what a file's first lines mean, `columns` what type each column has, and
`decoding` turns records into rows. `source` joins them.
"""
