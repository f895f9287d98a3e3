"""Flower's Grid contract, and the replica that runs it."""

import asyncio
import contextlib
import threading

import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from hushfleet.federation import flower
from hushfleet.support.errors import IntegrityError
from hushfleet_cloud.coordinator import Coordinator
from hushfleet_cloud.store import Store
from hushfleet_cloud.training.grid import Closed, StreamGrid


@pytest.fixture
def grid():
    return StreamGrid(7)


def question(node, **options):
    return Message(RecordDict(), node, "train", **options)


def answer(data, word="yes", **metadata):
    content = RecordDict({"said": ConfigRecord({"word": word})})
    reply = Message(content, reply_to=flower.from_bytes(data))
    for name, value in metadata.items():
        setattr(reply.metadata, name, value)
    return flower.to_bytes(reply)


def test_a_reply_is_pulled_once_and_may_come_after_the_timeout(grid):
    sent = []
    with grid.joined("pi", sent.append) as node:
        message = question(node, group_id="3")
        assert grid.send_and_receive([message], timeout=0) == []
        assert grid.get_node_ids() == []
        grid.receive(node, answer(sent[0]))
        assert grid.get_node_ids() == [node]
    ids = [message.metadata.message_id]
    [reply] = grid.pull_messages(ids)
    about = reply.metadata
    assert (about.run_id, about.src_node_id, about.group_id) == (7, node, "3")
    assert [about.reply_to_message_id] == ids
    assert grid.pull_messages(ids) == []


def test_a_node_answers_only_for_itself_and_only_once(grid):
    sent = []
    with grid.joined("a", sent.append) as a, grid.joined("b", sent.append) as b:
        ids = grid.push_messages([question(a), question(b)])
        grid.receive(b, answer(sent[0], "forged"))
        assert (grid.pull_messages(ids), grid.get_node_ids()) == ([], [])
        grid.receive(a, answer(sent[0], "first", message_type="query.other", ttl=-1e9))
        grid.receive(a, answer(sent[0], "second"))
        [reply] = grid.pull_messages(ids)
        assert (reply.content["said"]["word"], reply.metadata.message_type) == ("first", "train")
        for damaged in (b"", b"\xff"):
            with pytest.raises(IntegrityError):
                grid.receive(b, damaged)


def test_with_no_timeout_a_lost_node_or_an_expired_message_is_an_error(grid):
    with contextlib.ExitStack() as streams:
        silent = streams.enter_context(grid.joined("silent", lambda data: None))
        with grid.joined("gone", lambda data: None) as gone:
            pass
        replies = grid.send_and_receive([question(gone), question(silent, ttl=0.01)])
    codes = flower.ErrorCode
    assert [r.error.code for r in replies] == [codes.NODE_UNAVAILABLE, codes.MESSAGE_UNAVAILABLE]


def test_a_device_that_connects_again_is_one_new_node(grid):
    sent = []
    with grid.joined("pi", sent.append) as old, grid.joined("pi", sent.append) as new:
        assert (sent, grid.get_node_ids()) == ([None], [new])
        assert old != new


def test_closing_ends_a_wait(grid):
    def close(data):
        if data:
            threading.Thread(target=grid.close).start()

    with grid.joined("pi", close) as node, pytest.raises(Closed):
        grid.send_and_receive([question(node)])


def test_the_coordinator_takes_up_its_duty_again_after_a_fault(tmp_path):
    store, starts = Store(tmp_path), []
    store.migrate()

    async def duty():
        starts.append(1)
        raise OSError("the database is restarting")

    async def campaign_twice():
        coordinator = Coordinator(store, duty)
        for _ in range(2):
            await coordinator.campaign()
            await asyncio.sleep(0)

    asyncio.run(campaign_twice())
    assert len(starts) == 2
