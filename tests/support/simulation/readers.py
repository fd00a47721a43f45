"""Fake readers, on nodes that can be lost with the rows stored there."""

import asyncio
import itertools
from dataclasses import dataclass

from raydata_feed import hashing
from raydata_feed.errors import DataError
from raydata_feed.protocol.reader import Host, InputLost, Outcome, ReaderLost
from raydata_feed.reader.tasks.diagnose import Trace
from raydata_feed.reader.tasks.gather import Gather
from raydata_feed.reader.tasks.read import Hold, Piece, Pieces, Read
from raydata_feed.reader.tasks.survey import MakeSurvey
from raydata_feed.reader.tasks.transform import Made, Transform
from simulation.data import rows_of


@dataclass
class Stored:
    rows: list[int]
    node: str
    lost: bool = False


class Cluster:
    """The coordinator's ReaderFactory."""

    def __init__(self, schedule, random, delay, tell):
        self.schedule, self.random, self.delay = schedule, random, delay
        self._names = (f"node {number}" for number in itertools.count())
        self.nodes = [next(self._names) for _ in range(schedule.nodes)]
        self.readers, self.stored = [], []
        self.tell = tell  # of the place that a trace has come to

    def create(self):
        self.readers.append(FakeReader(self, self.random.choice(self.nodes)))
        return self.readers[-1]

    async def live_nodes(self):
        await asyncio.sleep(self.delay())
        return set(self.nodes)

    async def ask_shuffler(self, method, *args):
        await asyncio.sleep(self.delay())
        return self.schedule.data.ask_shuffler(method, *args)

    def kill_reader(self):
        if living := [reader for reader in self.readers if not reader.dead]:
            self.random.choice(living).die()

    def lose_outputs(self):
        for stored in self.stored:
            stored.lost |= self.random.random() < 0.5

    def lose_node(self):
        node = self.nodes.pop(self.random.randrange(len(self.nodes)))
        self.nodes.append(next(self._names))
        for stored in self.stored:
            stored.lost |= stored.node == node
        for reader in self.readers:
            if reader.node == node:
                reader.die()


class FakeReader:
    """It runs its tasks in the order in which they were sent, each after a delay."""

    def __init__(self, cluster, node):
        self._cluster, self._data, self.node = cluster, cluster.schedule.data, node
        self._free_at = 0.0
        self.dead = self.stopped = False

    async def start(self):
        await asyncio.sleep(self._cluster.delay())
        if self.dead:
            raise ReaderLost
        return Host(0, self.node)

    def run(self, task, inputs):
        loop = asyncio.get_running_loop()
        answer = loop.create_future()
        self._free_at = max(self._free_at, loop.time()) + self._cluster.delay() + 1e-6
        loop.call_at(self._free_at, self._answer, answer, task, inputs)
        return answer

    def die(self):
        self.dead = True

    def stop(self):
        self.dead = self.stopped = True

    def _answer(self, answer, task, inputs):
        if answer.done():
            return
        if self.dead or any(stored.lost for stored in inputs):
            answer.set_exception(ReaderLost() if self.dead else InputLost())
            return
        try:
            outputs, value = self._work(task, [stored.rows for stored in inputs])
        except DataError as error:
            self._fail(answer, task, error)
            return
        self._cluster.stored += (refs := [Stored(rows, self.node) for rows in outputs])
        counts = list(map(len, outputs))
        answer.set_result((Outcome(counts, [count * self._data.row_bytes for count in counts], value), refs))

    def _fail(self, answer, task, error):
        if not self._cluster.schedule.lethal:
            answer.set_result((error, []))
            return
        if isinstance(task, Trace):
            self._cluster.tell(error)
        self.die()
        asyncio.get_running_loop().call_later(1e-7, lambda: answer.done() or answer.set_exception(ReaderLost()))

    def _work(self, task, inputs):
        match task:
            case Trace():
                self._work(task.task, inputs)
            case MakeSurvey():
                return [[]] * task.output_count(), self._data.survey
            case Read():
                rows, pieces = self._read(task)
                return [rows], pieces
            case Hold():
                return [], self._read(task.read)[1]
            case Gather():
                rows = _cut([*inputs, task.held and self._read(task.held)[0]], task.spans)
                rows = [rows[place] for place in hashing.permutation(task.key, len(rows)).tolist()]
                return [rows[first : first + task.output_rows] for first in range(0, len(rows), task.output_rows)], None
            case Transform():
                calls = [_cut(inputs, spans) for spans in task.calls]
                made = Made([(len(rows), len(rows) * self._data.row_bytes, None) for rows in calls], None)
                return [list(itertools.chain(*calls))], made
        assert not task.output_count(), f"a fake reader cannot run {task}"
        return [], None

    def _read(self, read):
        if (read.epoch.number, read.window) == self._cluster.schedule.bad_window:
            raise DataError("a bad record")
        rows, pieces = [], []
        for lane, limit, piece in read.shares:
            most = max(1, limit // self._data.row_bytes)
            rest = rows_of(lane)[piece * most :]
            rows += (taken := rest[:most])
            pieces.append(Piece(len(taken), len(taken) * self._data.row_bytes, len(rest) > most))
        return rows, Pieces(pieces, {})


def _cut(inputs, spans):
    return [row for input, first, count in spans for row in inputs[input][first : first + count]]
