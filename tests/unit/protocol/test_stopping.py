"""Both sides of the stop, joined by a link that delivers a message only when a test says so."""

import itertools

import pytest

from raydata_feed.errors import FeedError, TrainerLost
from raydata_feed.protocol.messages import Point, Progress
from raydata_feed.protocol.stopping import CoordinatorSide, RankSide, Stopped, is_urgent


class Link:
    def __init__(self, *steps):
        """Each rank connects and takes that many steps. None stands for one that does not connect."""
        self.coordinator, self.ranks = CoordinatorSide(len(steps), 0), [RankSide() for _ in steps]
        self._numbers = itertools.count()
        for rank, count in enumerate(steps):
            if count is not None:
                self.connect(rank)
                self.ranks[rank].point = Point(0, 0, count)

    def connect(self, rank):
        self.coordinator.connect(rank)
        self.ranks[rank].connect(self.coordinator.state, 0)

    def progress(self, rank):
        side = self.ranks[rank]
        return Progress(next(self._numbers), side.point, side.halted, side.done, 0, 0.0, 0.0, {}, [])

    def exchange(self, *ranks):
        """Each rank in turn hears the state, and answers."""
        for rank in ranks:
            self.ranks[rank].hear(self.coordinator.state)
            self.coordinator.report(rank, self.progress(rank), self.ranks[rank].seen)

    def train(self, rank):
        """Takes steps until the rank must wait, and returns how many it has had."""
        side = self.ranks[rank]
        while side.may_pass(following := side.point._replace(step=side.point.step + 1)):
            side.point = following
            assert following.step < 100, "it never halts"
        return side.point.step

    def ends(self, rank, raising=Stopped, match=None):
        with pytest.raises(raising, match=match):
            self.train(rank)
        return self.ranks[rank].point.step


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_stop_is_the_furthest_point_whoever_answers_first(order):
    link = Link(2, 7, 4)
    link.coordinator.request(None, False)
    link.exchange(*order[:2], *order[:2])
    assert (link.coordinator.state.stop, link.coordinator.phase()) == (None, "stopping")
    assert link.train(order[0]) == (2, 7, 4)[order[0]] and not link.ranks[order[0]].is_settled()
    link.exchange(order[2], *order)
    assert [side.at_stop() for side in link.ranks] == [False, True, False]
    assert [link.ends(rank) for rank in order] == [7, 7, 7]


def test_a_rank_that_halts_before_it_connects_stays_halted():
    link = Link(None)
    link.ranks[0].halt()
    link.connect(0)
    assert link.train(0) == -1


def test_progress_from_before_the_halt_settles_nothing_and_does_not_replace_newer():
    link = Link(1, 0)
    early = link.progress(0)
    link.ranks[0].point = Point(0, 0, 5)
    link.coordinator.request(None, False)
    link.coordinator.report(0, early)
    link.exchange(1)
    assert link.coordinator.state.stop is None
    link.exchange(0)
    link.coordinator.report(0, early)
    assert link.coordinator.state.stop == link.coordinator.furthest() == Point(0, 0, 5)


def test_an_old_state_does_not_unsettle_a_rank():
    link = Link(3)
    link.coordinator.request(None, False)
    old = link.coordinator.state
    link.exchange(0, 0)
    link.ranks[0].hear(old)
    assert link.ends(0) == 3


def test_a_rank_that_connects_during_the_halt_is_waited_for_and_a_later_one_goes_to_the_stop():
    link = Link(3, None, None)
    link.coordinator.request(None, False)
    link.connect(1)
    link.exchange(0)
    assert link.coordinator.state.stop is None
    link.exchange(1, 1)
    link.connect(2)
    assert [link.ends(1), link.ends(2)] == [3, 3]


def test_a_rank_connects_once():
    with pytest.raises(FeedError, match="rank 0 has connected"):
        Link(0).connect(0)


def test_closing_a_loader_stops_the_others_at_its_point():
    link = Link(6, 2)
    link.ranks[0].close()
    link.exchange(0)
    link.coordinator.disconnect(0, None, False)
    link.exchange(1, 1)
    assert link.ends(1) == 6 and link.coordinator.unfinished() == [1]
    link.ranks[1].finish()
    link.exchange(1)
    assert (link.coordinator.phase(), link.coordinator.error()) == ("finished", None)


@pytest.mark.parametrize(("steps", "unfinished"), [(0, [0]), (1, [0, 1])])
def test_an_absent_rank_has_finished_only_if_no_step_was_taken(steps, unfinished):
    link = Link(steps, None)
    link.coordinator.request(None, False)
    link.exchange(0)
    assert link.coordinator.unfinished() == unfinished


def test_the_first_error_is_raised_at_the_stop_and_is_not_urgent_for_the_others():
    link = Link(4, 1)
    link.coordinator.request(FeedError("first"), False)
    link.coordinator.request(FeedError("second"), False)
    assert link.coordinator.is_over(patient=False) and not link.coordinator.is_over(patient=True)
    link.exchange(0, 1, 1)
    with pytest.raises(FeedError, match="first") as raised:
        link.train(1)
    assert link.ranks[1].point.step == 4 and link.ranks[1].failed
    assert [is_urgent(error) for error in (raised.value, None, FeedError("own"), KeyError())] == [0, 0, 1, 1]


def test_an_urgent_error_is_raised_at_once_even_after_a_clean_stop():
    link = Link(4, 1)
    link.coordinator.request(None, False)
    link.exchange(0, 1, 1)
    link.coordinator.request(FeedError("late"), True)
    assert not link.coordinator.all_heard()
    link.exchange(0, 1)
    assert link.ends(1, FeedError, "late") == 1
    assert link.coordinator.all_heard() and link.coordinator.phase() == "failed"


def test_a_rank_that_has_failed_still_acknowledges_later_states():
    """Or else its watch would return at once, again and again."""
    link = Link(4)
    link.coordinator.fail(FeedError("now"))
    link.exchange(0, 0)
    assert link.ranks[0].seen == link.coordinator.state.number == 2


def test_a_death_is_an_error_unless_the_rank_had_finished():
    link = Link(4, 1)
    link.ranks[0].finish()
    link.exchange(0)
    link.coordinator.lose(0)
    assert link.coordinator.phase() == "running"
    link.coordinator.lose(1)
    assert isinstance(link.coordinator.error(), TrainerLost) and link.coordinator.error().rank == 1


def test_closing_the_feed_fails_only_the_ranks_with_steps_left():
    link = Link(4, 1)
    link.ranks[0].finish()
    link.coordinator.close()
    link.exchange(0, 1)
    assert [link.ends(0), link.ends(1, FeedError, "the feed was closed")] == [4, 1]
    assert "closed" in str(link.coordinator.error())


def test_a_rank_that_hears_late_that_the_feed_was_closed_does_not_take_it_for_a_clean_stop():
    link = Link(1, 4)
    link.coordinator.close()
    link.exchange(0, 1)
    assert link.ends(1, FeedError, "the feed was closed") == 4


def test_losing_the_coordinator_keeps_an_earlier_error_and_spares_a_finished_rank():
    link = Link(1, 1, 1)
    link.coordinator.request(FeedError("first"), False)
    link.exchange(0)
    link.ranks[2].finish()
    for side in link.ranks:
        side.lose(FeedError("gone"))
    assert [link.ends(0, FeedError, "first"), link.ends(1, FeedError, "gone"), link.ends(2)] == [1, 1, 1]


def test_a_seek_makes_a_finished_rank_unfinished_again():
    link = Link(3)
    link.ranks[0].finish()
    link.exchange(0)
    assert link.coordinator.unfinished() == []
    link.ranks[0].seek(Point(1, 0, -1))
    link.exchange(0)
    assert link.coordinator.unfinished() == [0]
