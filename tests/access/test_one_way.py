import pytest

from hushfleet.access import one_way
from hushfleet.support.errors import IntegrityError


def test_each_message_opens_alone_and_only_as_it_was_sent():
    private, public = one_way.new_pair()
    sender = one_way.Sender(public)
    count = one_way.MESSAGES_A_KEY + 1
    bodies = [sender.encrypt(b"reading", b"%d" % number) for number in range(count)]
    assert len({body[: one_way.KEY_BYTES] for body in bodies}) == 2
    assert one_way.decrypt(private, bodies[-1], b"%d" % (count - 1)) == b"reading"

    body = bodies[0]
    flipped = [body[:n] + bytes([body[n] ^ 0x80]) + body[n + 1 :] for n in range(len(body))]
    attempts = [(private, each, b"0") for each in (*flipped, body[:9], bytes(len(body)))]
    for attempt in (*attempts, (private, body, b"1"), (public, body, b"0")):
        with pytest.raises(IntegrityError):
            one_way.decrypt(*attempt)
