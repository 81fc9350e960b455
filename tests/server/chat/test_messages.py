"""A message's text."""

import time

from corelm.server.chat.messages import Message


def test_many_parts_are_joined_in_linear_time():
    message = Message(role="user", content=[{"type": "text", "text": "x" * 40}] * 40_000)
    start = time.process_time()
    assert message.text() == "\n".join(["x" * 40] * 40_000)
    assert time.process_time() - start < 1
