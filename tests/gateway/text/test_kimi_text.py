"""What Kimi needs: a Python tokenizer over bytes that takes `thinking` itself, and calls that are numbered."""

import pytest
from transformers import PreTrainedTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ascend_ray.errors import RequestError
from ascend_ray.gateway.parsing import TOOL_FORMATS
from ascend_ray.gateway.requests.events import ToolCall
from ascend_ray.gateway.requests.reply_format import EventParser, ReplyFormat, ToolUse, next_call_number
from ascend_ray.gateway.text.chat_template import ChatTemplate
from ascend_ray.gateway.text.text_stream import Characters
from ascend_ray.gateway.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
LETTERS = bytes_to_unicode()


class ByteTokenizer(PreTrainedTokenizer):
    vocab_size = 256

    def __init__(self):
        self.byte_decoder = {letter: byte for byte, letter in LETTERS.items()}
        super().__init__(chat_template="<think>{{ '' if thinking else '</think>' }}")

    def get_vocab(self):
        return dict(self.byte_decoder)

    def _tokenize(self, text):
        return [LETTERS[byte] for byte in text.encode()]

    def _convert_token_to_id(self, token):
        return self.byte_decoder[token]

    def _convert_id_to_token(self, index):
        return LETTERS[index]

    def convert_tokens_to_string(self, tokens):
        return bytes(map(self.byte_decoder.get, tokens)).decode(errors="replace")

    def apply_chat_template(self, conversation, thinking=True, **options):
        return super().apply_chat_template(conversation, thinking=thinking, **options)


def test_a_character_may_span_tokens():
    tokenizer, characters = Tokenizer(ByteTokenizer()), Characters()
    token_ids = tokenizer.encode("猫 🙂", add_special_tokens=False)
    assert "".join(characters.feed(tokenizer.token_bytes(token)) for token in token_ids) == "猫 🙂"


def test_thinking_is_turned_off_by_either_name():
    template = ChatTemplate(ByteTokenizer(), None)
    assert template.render(HELLO) == "<think>"
    for name in ("thinking", "enable_thinking"):
        assert template.render(HELLO, variables={name: False}) == "<think></think>"
    with pytest.raises(RequestError, match="may not set chat_template"):
        template.render(HELLO, variables={"chat_template": "{{ 1 }}"})


def test_minimax_has_a_third_name():
    template = ChatTemplate(ByteTokenizer(), "{{ '</mm:think>' if thinking_mode == 'disabled' else '<mm:think>' }}")
    assert template.render(HELLO, variables={"enable_thinking": False}) == "</mm:think>"


@pytest.mark.parametrize(("ids", "first"), [([], 0), (["call_a", None], 2), (["functions.now:5"], 6)])
def test_calls_are_numbered_through_the_conversation(ids, first):
    number = next_call_number([*HELLO, *({"role": "assistant", "tool_calls": [{"id": each}]} for each in ids)])
    tools = ToolUse.of([{"function": {"name": "now"}}], "required", True, TOOL_FORMATS["kimi_k2"])
    parser = EventParser(ReplyFormat(tools, None, "closed", True, frozenset(), number))
    calls = [event for event in parser.feed('[{"name": "now"}, {"name": "now"}]', True) if isinstance(event, ToolCall)]
    assert [call.id for call in calls] == [f"functions.now:{first}", f"functions.now:{first + 1}"]
