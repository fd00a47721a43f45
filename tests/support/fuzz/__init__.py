"""A seeded fuzzer for the compiled parsers. Any input must give the values that another library gives, or be refused.

A target makes and checks one case from a `Case`, which depends on the target's name and a seed alone.
"""

from fuzz import archives, categories, copies, examples, images, mixtures, texts, values

# Each target's share of the time, in percent.
TARGETS = {
    "example": (examples.check_examples, 27),
    "tfrecord": (examples.check_tfrecord, 22),
    "csv": (texts.check_csv, 11),
    "jsonl": (texts.check_jsonl, 10),
    "lines": (texts.check_lines, 3),
    "tar": (archives.check_tar, 9),
    "copies": (copies.check_copies, 6),
    "categories": (categories.check_categories, 1),
    "mixtures": (mixtures.check_mixtures, 2),
    "jpeg": (images.check_jpegs, 3),
    "png": (images.check_pngs, 3),
    "values": (values.check_values, 3),
}
