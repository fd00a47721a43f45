"""What must hold at the end of any schedule."""

from raydata_feed.errors import DataError, FeedError, TrainerLost
from raydata_feed.protocol.messages import Point
from simulation.schedules import FAILURES, STOPS

CAUSES = {  # of the errors that a fault may end a feed with
    "the driver failed": "driver_fails",
    "a trainer failed": "rank_fails",
    "died": "rank_dies",
    "did not connect": "rank_never_connects",
    "the feed was closed": "feed_closes",
}


def check(run):
    assert not run.tasks_left, f"tasks were left: {run.tasks_left}"
    assert all(reader.stopped for reader in run.cluster.readers), "a reader was left"
    for rank in run.ranks:
        script, meets_bad_record = expected(run.schedule, rank.rank)
        assert rank.passed == script[: len(rank.passed)], "the order has changed"
        _check_ending(run, rank, len(rank.passed) == len(script), meets_bad_record)
    _check_every_row_once(run)
    _check_stop(run)
    _check_error(run)


def expected(schedule, rank):
    """The points that a rank passes if nothing stops it, with its rows there, and whether a bad record ends them."""
    steps, script, generation = schedule.steps, [], 0
    for epoch, resumed_at, most in schedule.passes:
        if resumed_at is not None:
            generation += 1
            script.append((Point(generation, epoch, -1), None))
        script.append((Point(generation, epoch, 0), None))
        rows, bad = _readable(schedule, epoch, resumed_at or 0)
        whole = steps.settled(len(rows)) if bad else steps.shape(len(rows))[0]
        count = whole if bad else steps.count(len(rows))
        for step in range(count)[:most]:
            cut = steps.whole(rank, step, 1) if step < whole else steps.tail(rank, step, len(rows))
            script.append((Point(generation, epoch, step + 1), rows[cut.start : cut.start + cut.size]))
        if bad and (most is None or most > count):
            return script, True
    return [*script, (Point(generation, schedule.epochs, 0), None)], False


def _readable(schedule, epoch, first):
    """The epoch's rows from `first` on, and whether a bad record follows them."""
    rows = []
    for number, window in enumerate(schedule.data.windows(epoch)):
        if (epoch, number) == schedule.bad_window and first <= len(rows) + len(window):
            return rows[first:], True
        rows += window
    return rows[first:], False


def _check_ending(run, rank, came_to_the_end, meets_bad_record):
    schedule = run.schedule
    if not schedule.has(*STOPS, *FAILURES):
        assert came_to_the_end, f"rank {rank.rank} lost steps"
        assert isinstance(rank.ending, DataError) if meets_bad_record else rank.ending == "finished"
    if rank.ending == "finished":
        assert came_to_the_end and not meets_bad_record
    if rank.ending == "stopped" and not schedule.has(*STOPS, "rank_dies"):
        untaken = expected(schedule, rank.rank)[0][len(rank.passed) :]
        # A rank that has had its last epoch is done, even if it was about to load a checkpoint.
        was_done = rank.stop.point.epoch == schedule.epochs - 1 and untaken[0][0].step == -1
        assert was_done or all(rows is None for _, rows in untaken), f"rank {rank.rank} ended early, with no error"


def _check_every_row_once(run):
    """It counts the rows that were taken, and so does not rest on the planner as `expected` does."""
    schedule, generation = run.schedule, 0
    for epoch, resumed_at, most in schedule.passes:
        generation += resumed_at is not None
        steps = [rows for rank in run.ranks for point, rows in rank.passed if point[:2] == (generation, epoch)]
        taken = sorted(row for rows in steps for row in rows or ())
        assert len(taken) == len(set(taken)), "a row came twice"
        whole = most is None and not resumed_at and schedule.steps.remainder != "drop"
        if whole and all(rank.ending == "finished" for rank in run.ranks):
            assert taken == schedule.data.rows, "a row was lost"
    undisturbed = all(each.steps is None and each.resumed_at is None for each in schedule.passes)
    if undisturbed and all(rank.ending == "finished" for rank in run.ranks) and not schedule.has(*FAILURES):
        counted = run.stats["rows_delivered"] + run.stats["rows_dropped"]
        assert counted == schedule.epochs * len(schedule.data.rows), "the figures do not add up"


def _check_stop(run):
    stops = {state.stop for state in run.states} - {None}
    assert len(stops) <= 1, f"the stop has moved: {stops}"
    for stop in stops:
        assert all(rank.stop.point <= stop for rank in run.ranks if rank.ending != "died"), "a rank passed the stop"
    if not run.schedule.has(*FAILURES):
        staying = {rank.stop.point for rank in run.ranks if rank.ending != "left"}
        assert len(staying) <= 1, f"the ranks are not in lockstep: {staying}"
        assert all(point == max(rank.stop.point for rank in run.ranks) for point in staying)
        assert run.stats["rows_delivered"] == sum(rank.rows for rank in run.ranks)


def _check_error(run):
    kept = {str(state.error) for state in run.states if state.error and not state.closed}
    assert len(kept) <= 1, f"the first error was not kept: {kept}"
    raised = [rank.ending for rank in run.ranks if isinstance(rank.ending, FeedError)]
    for error in filter(None, [*raised, run.error]):
        if isinstance(error, DataError):
            assert run.schedule.bad_window, error
        else:
            assert any(words in str(error) and run.schedule.has(kind) for words, kind in CAUSES.items()), error
        if isinstance(error, TrainerLost):
            assert run.ranks[error.rank].ending in ("died", "absent")
    if raised and not run.schedule.has("feed_closes"):
        assert run.error is not None, "join did not raise"
