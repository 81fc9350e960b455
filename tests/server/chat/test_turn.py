"""A turn can be planned from a tokenizer alone, with no engine and no server."""

from corelm.configs.chat import ChatConfig
from corelm.server.chat.conversation import TurnRequest
from corelm.server.chat.parsers.base import Piece
from corelm.server.chat.parsers.json_calls import HermesCalls
from corelm.server.chat.parsers.registry import CALL_PARSERS
from corelm.server.chat.template import ChatTemplate
from corelm.server.chat.turn import plan_turn
from corelm.server.text.tokenizer import Tokenizer
from tests.servers import user


class BracketCalls(HermesCalls):
    open, close = "[call]", "[/call]"


def test_a_registered_parser_is_detected_and_gives_the_grammar(tiny, monkeypatch):
    monkeypatch.setitem(CALL_PARSERS, "brackets", BracketCalls)
    settings = ChatConfig(chat_template="{# tool_calls: [call] #}Say {{ messages[0].content }}")
    template = ChatTemplate(Tokenizer(tiny), settings)
    tools = [{"function": {"name": "f"}}]
    turn = plan_turn(template, TurnRequest(messages=user("a"), tools=tools, tool_choice="required"))
    assert turn.prompt == "Say a" and "[/call]" in turn.grammar.serialize()
    pieces = turn.parser().feed('[call]{"name": "f", "arguments": {}}[/call]', is_last=True)
    assert pieces == [Piece("call", "f"), Piece("arguments", "{}")]
