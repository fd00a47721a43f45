"""Every number and rule that shapes the order of rows.

A checkpoint holds its run's `Rules`, as a list, and a resume goes by those. So a new default changes only fresh runs.
Add a field at the end, and give the checkpoints that lack it the value that they were made with. The limits of the
samples follow the rules; a checkpoint holds the sizes that they led to.
"""

from __future__ import annotations

from typing import NamedTuple

WEIGHT_SUM = 1 << 62  # of the integers to which a mixture's weights are scaled. A checkpoint is bound to those
TURN_SPREAD = 0x9E3779B1  # keeps the turns of a mixture within a mixture apart from the outer one's
BZIP2_STEP = 4096  # compressed bytes that are decoded at a time
DECODER_BUFFERS = 2  # the decoders of a shuffle's open files may take the memory of this many buffers


class Rules(NamedTuple):
    # These decide how the rows of a window come together, all through a run.
    lanes: int = 32  # the most in a window, of plain files and of streams
    call_bytes: int = 4 << 20  # decoded bytes that a reader call aims for
    piece_slack: float = 1.5  # a piece may hold this much of its lane's share of the buffer
    part_slack: float = 1.25  # a part takes more pieces until it holds this much of the buffer
    chunk_bytes: int = 16 << 20  # that a chunk aims for where no stage follows the shuffle
    most_chunks: int = 256  # in a part, where one does
    least_call_rows: int = 16  # in the first call after a shuffle, and in any call of a small dataset
    buffer_bytes: int = 128 << 20  # a shuffle's default
    call_limit: int = 32 << 20  # a call that makes more bytes than this is split; 0 for no limit
    split_margin: int = 8  # how far below that limit its smaller calls aim
    probed_rows: int = 16  # a larger call of map_batches is tried on one row first, if the sample never reached it
    part_limit: bool = True  # whether a part may end before each lane has added a piece
    whole_windows: bool = True  # whether, without a shuffle, a position counts rows from its window's start
    fresh_turns: bool = True  # whether a row that a mixture repeats draws other random numbers each time
    follows_moves: bool = True  # whether rows that map_batches has permuted count as made, and draw as such

    # These decide the sizes of blocks, windows and calls, once, at a run's start.
    stage_sample: int = 64  # rows of the sample that go through the stages, which may be slow
    sample_bytes: int = 64 << 20  # that a stage makes of the sample at once, and that later chains are given of it
    window_blocks: int = 1000  # blocks that a window aims for
    block_records: int = 8  # a smaller block wastes too much of what is read on finding its edges
    small_call_bytes: int = 256 << 10  # below this, a call that runs no stage costs more than it does
    epoch_calls: int = 64  # a small dataset is still cut into this many calls, since its stages may be slow
    call_rows: int = 65_536  # the most in a call
    slow_call_rows: int = 1024  # the same for a stage that works a row at a time, since the first batch waits for one
    most_streams: int = 1 << 16  # beyond this, neighbouring row groups share a stream
    # Data that needs proof of its boundaries is read in each file's own order, which proves them with no scan, if it
    # has this many bytes and is this many times its largest file. Fewer files would not mix well that way.
    tracked_bytes: int = 1 << 30
    tracked_files: int = 200
    mixture_memory: int = 2  # a mixture of any number of sources takes the buffers of this many
    least_buffer_bytes: int = 64 << 10  # of one of its sources
    # A group of `pack` fills this many rows, since its last is half empty on average; but its tokens stay in bounds.
    pack_rows: int = 256
    least_pack_rows: int = 16
    least_pack_tokens: int = 1 << 18
    most_pack_tokens: int = 1 << 22
    most_pack_sequences: int = 1 << 18
    # With n steps in a group of `bucket_by_length`, a step spans about 1/n of the range of lengths.
    bucket_steps: int = 64
    least_bucket_steps: int = 8
    least_bucket_rows: int = 4096
    most_bucket_bytes: int = 128 << 20
    fetch_call_rows: int = 256  # items of `from_source` in a call, for which the first batch may wait
    # A stream gives a window rows from one place. So many compressed files are read side by side, each with this much
    # of the buffer; and where that is too few places, the rows of each read are spread over several windows.
    open_files: int = 768
    open_file_bytes: int = 160 << 10
    least_places: int = 640
    most_spread: int = 8
    # Whether nested JSON counts with the size of its text. If not, formats/jsonl/structs.py sizes it.
    json_as_text: bool = True
    # Whether on_error="skip" keeps the records and images that version 1 could not read. A skipped row moves the rest.
    reads_more: bool = True
    # Whether decode_image's "bilinear" is Pillow's. If not it is "draft", so that a run goes on with the same pixels.
    antialiases: bool = True

    def call_share(self, share: float) -> float:
        """The share of the usual call for a source with this share of the usual memory. Small calls are slow."""
        return min(1, max(8 * share, 1 / 32))


RULES = Rules()
# A checkpoint of version 1 holds the sizes that the second group of rules gave, and none of the rules themselves.
RULES_OF_VERSION_1 = Rules(
    32, 4 << 20, 1.5, 1.25, 16 << 20, 256, 16, 128 << 20, 0, 1, 0, False, False, False, False
)._replace(most_streams=1024, open_files=0, least_places=0, json_as_text=False, reads_more=False, antialiases=False)

SPREAD_COLUMNS = 256  # wider rows are not spread: each small part of a read would cost time for every column

# The limits of each format's sample, which decides types and the sizes of blocks.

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

# numpy, Arrow and token files take the same sample as fixed-length records
FORTRAN_GRAIN_ROWS, FORTRAN_GRAIN_BYTES = 4096, 16 << 20  # the least in a block, where each column is a read
NPZ_STEP_BYTES = 1 << 20  # that are inflated at a time; damage takes the rows from the start of its step
ARROW_READ_BYTES, ARROW_GRAIN_BYTES = 16 << 10, 4 << 20  # the least in a block for each buffer, and for all
ARROW_SAMPLE_FILES = 2  # where a whole batch is decoded for its first rows

PARQUET_SCHEMA_FILES = 16
PARQUET_SEARCHED_FILES = 256  # while no row, or no type for some column, has been seen
PARQUET_SAMPLE_FILES = 8
PARQUET_SAMPLE_ROWS = 1024
PARQUET_SAMPLE_BYTES = 4 << 20
PARQUET_SAMPLE_SHARE = 1 / 20  # of the data, that is read for the sample
PARQUET_FIRST_PAGES = 2 << 20  # what a column's first row usually costs to read: a dictionary and a page
PARQUET_BATCH_BYTES = 2 << 20  # that are decoded at a time; the sample ends with a whole batch
PARQUET_FIRST_ROWS, PARQUET_GROWTH, PARQUET_MOST_ROWS = 16, 16, 4096  # in a batch, where the footer tells no size

IMAGE_SAMPLE_FILES = 64
IMAGE_SAMPLE_BYTES = 16 << 20

# `concat` and `zip` read a member's grains, such as row groups, as streams if they decode to more than this
SEGMENT_BYTES = 64 << 10
MOST_SEGMENTS = 1 << 16  # beyond this, neighbouring grains share a stream
ZIP_HELD_BYTES = 64 << 20  # `zip` holds a stream that decodes to no more in memory, and so reads it at any place

# `split` reads data that does not know its rows, to give the parts exact sizes, if it is within both of these
SPLIT_COUNTED_BYTES, SPLIT_COUNTED_ROWS = 32 << 20, 1 << 21

MEMORY_SAMPLE_ROWS = 1000
MEMORY_SAMPLE_BYTES = 4 << 20

# `from_files`, for each file of the sample, and `rf.Source`, for each shard
CUSTOM_SAMPLE_SHARDS = 4
CUSTOM_SAMPLE_ROWS = 256
CUSTOM_SAMPLE_BYTES = 1 << 20
PACE_ROWS, PACE_BYTES = 1 << 14, 32 << 20  # how far a file is followed, at most, to see the function read on
SECTOR_BYTES = 4096
WHOLE_FILE_ROWS = 8
SAMPLE_ITEMS = 32  # of `from_source`; they may be slow, and the first batch waits for them
