"""Pipelines over nested JSON, which release 0.2.0 held as structs. Run as record.py is, it records nested.json."""

import json
import tempfile
from itertools import islice
from pathlib import Path

import raydata_feed as rf
from released.data import scramble

RECORDED = Path(__file__).with_suffix(".json")
ROWS, STEP_ROWS, STEPS = 3000, 20, 48


def chat(id):
    """Later rows take more room as structs than their text suggests, so that windows come in parts."""
    call = {"role": "assistant", "arguments": {"city": "Oslo"} if id % 2 else {"minutes": 5}}
    turns = [{"role": "user", "content_of_the_message": "x" * (scramble(id) % 30)}, call]
    return {"id": id, "messages": turns if id < 1100 else [*turns, *[{}] * (scramble(id) % 9)], "note": None}


def regular(row):
    turns = [{"a_rather_long_key": 1, "text": "x" * (row["id"] % 9)}]
    return {"id": row["id"], "messages": turns * (1 if row["id"] < 1100 else 4)}


def write(folder):
    late = {"messages": [{"role": 1}], "note": "text", "system": "be brief"}
    for name, changed in {"chats": (), "late": [2 * ROWS - 1], "often": range(1100, 2 * ROWS, 7)}.items():
        rows = (chat(id) | (late if id in changed else {}) for id in range(2 * ROWS))
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def windows(data):
    return data.shuffle(seed=7, buffer_bytes=60_000)


CASES = {
    "jsonl": lambda folder: windows(rf.read_jsonl(folder / "chats")),
    "jsonl_map": lambda folder: windows(rf.read_jsonl(folder / "chats").map(lambda row: row)),
    "late_key": lambda folder: rf.read_jsonl(folder / "late", key_column="key"),
    "skipped": lambda folder: windows(rf.read_jsonl(folder / "often", on_error="skip")),
    "items": lambda _: windows(rf.from_items(map(chat, range(ROWS)))),
    "map": lambda _: windows(rf.range(ROWS).map(regular)),
}


def steps(name, folder, count, resume=None):
    """The ids of each step, and the checkpoint after it."""
    with rf.Feed(CASES[name](folder).batch(STEP_ROWS), epochs=1, resume=resume) as feed, feed.loader() as loader:
        return [(batch["id"].tolist(), loader.state_dict()) for batch in islice(loader, count)]


if __name__ == "__main__":
    entries = []
    with tempfile.TemporaryDirectory() as temporary:
        write(Path(temporary))
        for name in CASES:
            made = steps(name, Path(temporary), 70 + STEPS)
            checkpoint, firsts = made[69][1], [ids[0] for ids, _ in made[70:]]
            assert checkpoint["version"] == 1
            entries.append(f'"{name}": {json.dumps({"checkpoint": checkpoint, "then": firsts})}')
    RECORDED.write_text("{\n" + ",\n".join(entries) + "\n}\n")
