"""A slow SentencePiece tokenizer that comes as code with the model."""

import random

import pytest
import sentencepiece

from ascend_ray.errors import UserError
from ascend_ray.gateway.text.text_stream import Characters
from ascend_ray.gateway.text.tokenizer import Tokenizer
from tests.support import pangu
from tests.support.server import Server


@pytest.fixture(autouse=True)
def private_module_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))


def test_its_code_needs_consent(tiny):
    with pytest.raises(UserError, match="--trust-remote-code"):
        Tokenizer.load(tiny("pangu"), trust_remote_code=False)


@pytest.mark.parametrize("dummy_prefix", [False, True])
def test_token_by_token_gives_back_the_text(tmp_path, dummy_prefix):
    tokenizer = Tokenizer.load(pangu.save_tokenizer(tmp_path, dummy_prefix=dummy_prefix), trust_remote_code=True)
    chance = random.Random(0)
    for _ in range(50):
        text = "".join(chance.choices(["the", " cat", "  ", "你好", "龘", "🦉", "\n", "é", "x"], k=8))
        characters, ids = Characters(), tokenizer.encode(text, add_special_tokens=False)
        assert "".join(characters.feed(tokenizer.token_bytes(token)) for token in ids) == " " * dummy_prefix + text


def test_it_skips_what_its_own_decode_skips_and_so_keeps_the_marks_around_thoughts(tmp_path):
    tokenizer = Tokenizer.load(pangu.save_tokenizer(tmp_path), trust_remote_code=True)
    ids = tokenizer.encode("[unused16] the cat[unused17] the[unused10]", add_special_tokens=True)
    text = b"".join(tokenizer.token_bytes(token) for token in ids if token not in tokenizer.special_ids).decode()
    assert text == tokenizer.hf.decode(ids, skip_special_tokens=True) == "[unused16] the cat[unused17] the"


def test_a_streamed_chat_is_what_sentencepiece_decodes(tiny):
    pieces = sentencepiece.SentencePieceProcessor(model_file=str(tiny("pangu") / "tokenizer.model"))
    # Random bytes are not text, and the two sides replace them differently.
    banned = [i for i in range(1003) if i < 7 or i >= pangu.PIECES or pieces.is_byte(i)]
    request = {"model": "pangu", "messages": [{"role": "user", "content": "你好 🦉"}], "max_tokens": 40, "seed": 0}
    request |= {"logit_bias": dict.fromkeys(map(str, banned), -100), "extra_body": {"return_token_ids": True}}
    with Server(tiny("pangu"), "--trust-remote-code", "--served-model-name", "pangu") as server:
        whole = server.client.chat.completions.create(**request)
        chunks = list(server.client.chat.completions.create(**request, stream=True))
    assert pieces.decode(whole.prompt_token_ids).endswith("[unused9]用户：你好 🦉[unused10][unused9]助手：")
    assert whole.choices[0].message.content == pieces.decode(whole.choices[0].token_ids)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
