"""One input of a mixture, as the coordinator reads it."""

import asyncio

from raydata_feed.coordinator.chunks import EpochRun, Tally
from raydata_feed.coordinator.nodes.mix import _Input
from raydata_feed.plan.shuffler import Epoch


def test_it_can_be_closed_while_a_cancelled_read_unwinds():
    async def scenario():
        reading, ended = asyncio.Event(), []

        async def chunks(run, position):
            try:
                reading.set()
                yield await asyncio.Future()
            finally:
                ended.append(True)

        input = _Input(chunks, EpochRun(Epoch(0), Tally(print)), None, 100)
        fill = asyncio.create_task(input.fill(1, False))
        await reading.wait()
        fill.cancel()
        await input.close()
        await asyncio.wait([fill])
        return fill.cancelled(), ended

    assert asyncio.run(scenario()) == (True, [True])
