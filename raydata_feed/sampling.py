"""The limits of each format's sample. It decides types and the sizes of blocks, so a change here changes the order."""

# Files of records: TFRecord, CSV, text, JSON Lines and WebDataset
RECORD_SAMPLE_FILES = 8
RECORD_SAMPLE_ROWS = 1024
RECORD_SAMPLE_BYTES = 4 << 20
SAMPLE_STREAM_STEP = 4096  # compressed bytes that are inflated at a time, of fixed-length records too
RECORDS_FOR_A_SHAPE = 16  # in fewer Examples than this, lists can have the same length by chance
UNZIPPED_BATCH_BYTES = 16 << 20  # of WebDataset members that are unzipped at a time; the first batch is the sample

# The heads of CSV files, which decide the types
CSV_SAMPLE_FILES = 8
CSV_SAMPLE_BYTES = 1 << 20
CSV_SAMPLE_LINES = 8  # in a head, however long they are

FIXED_SAMPLE_FILES = 8
FIXED_SAMPLE_ROWS = 128  # of each file
FIXED_SAMPLE_BYTES = 128 << 10  # of each file
FIXED_SAMPLE_TOTAL_BYTES = 32 << 20  # large records are taken from fewer files

PARQUET_SCHEMA_FILES = 16
PARQUET_SEARCHED_FILES = 256  # while no row, or no type for some column, has been seen
PARQUET_SAMPLE_FILES = 8
PARQUET_SAMPLE_ROWS = 1024
PARQUET_SAMPLE_BYTES = 4 << 20
PARQUET_SAMPLE_SHARE = 1 / 20  # of the data, that is read for the sample
PARQUET_FIRST_PAGES = 2 << 20  # what a column's first row usually costs to read: a dictionary and a page
PARQUET_BATCH_BYTES = 2 << 20  # that are decoded at a time; the sample ends with a whole batch

IMAGE_SAMPLE_FILES = 64
IMAGE_SAMPLE_BYTES = 16 << 20

MEMORY_SAMPLE_ROWS = 1000
MEMORY_SAMPLE_BYTES = 4 << 20
