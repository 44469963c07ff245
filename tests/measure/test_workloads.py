from collections import Counter
from random import Random

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from ascend_ray.errors import UserError
from ascend_ray.measure.vocabulary import PromptVocabulary, load_vocabulary
from ascend_ray.measure.workloads import Request, random_requests, read_requests

LINES = '{"prompt": "naïve\u2028你好", "output_tokens": 7}\n{"prompt": [1, 2]}\n'


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(), st.integers(1, 30), st.integers(1, 8), st.integers(0, 40), st.floats(0, 0.99))
def test_lengths_and_shared_prefixes(seed, count, num_prefixes, length, ratio):
    shape = {"input_len": length, "output_len": 1, "prefix_len": 8, "num_prefixes": num_prefixes, "range_ratio": ratio}
    requests = random_requests(range(10**6), Random(seed), count, **shape)
    assert requests == random_requests(range(10**6), Random(seed), count, **shape)
    assert all(abs(len(each.prompt) - 8 - length) <= length * ratio and each.max_tokens == 1 for each in requests)
    uses = Counter(tuple(each.prompt[:8]) for each in requests).values()
    assert (sum(uses), len(uses)) == (count, min(count, num_prefixes))
    assert max(uses) - min(uses) <= 1


def test_the_range_ratio_spans_its_range():
    requests = random_requests(range(9), Random(0), 200, input_len=10, output_len=4, range_ratio=0.25)
    assert {len(each.prompt) for each in requests} == {8, 9, 10, 11, 12}
    assert {each.max_tokens for each in requests} == {3, 4, 5}


def test_text_prompts_have_exact_lengths_for_a_real_tokenizer():
    path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")
    tokenizer, own = Tokenizer.from_file(path), load_vocabulary(path)
    assert len(own.words) > 10_000
    assert tokenizer.encode(" " + " ".join(own.words)).ids == own.ids
    for words in (PromptVocabulary().words, own.words):
        [request] = random_requests(words, Random(0), 1, input_len=2000, output_len=1, prefix_len=5)
        assert len(tokenizer.encode(request.prompt)) == 2005


def test_a_folder_without_a_tokenizer_is_named(tmp_path):
    with pytest.raises(UserError, match=r"cannot load a tokenizer\.json from"):
        load_vocabulary(str(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \t\n\n"])
def test_files_as_people_save_them(tmp_path, encoding, newline):
    path = tmp_path / "requests.jsonl"
    path.write_bytes(2 * LINES.replace("\n", newline).encode(encoding))
    assert read_requests(path, chat=False) == 2 * [Request("naïve\u2028你好", 7), Request([1, 2], 256)]
    assert {each.max_tokens for each in read_requests(path, chat=False, output_len=3)} == {3}


@pytest.mark.parametrize(
    ("line", "chat", "cause"),
    [
        (b'{"prompt": "a"', False, "one JSON object on each line"),
        (b"[1]", False, "Expected `object`"),
        (b'{"text": "a"}', False, 'either "prompt" or "messages"'),
        (b'{"prompt": "a", "messages": [{}]}', True, 'either "prompt" or "messages"'),
        (b'{"prompt": "a", "output_tokens": 0}', False, "output_tokens"),
        (b'{"messages": [{"role": "user"}]}', False, "--backend openai-chat"),
        (b'{"prompt": [1]}', True, "token ids need"),
        (b'{"prompt": "caf\xe9"}', False, "save the file as UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, chat, cause):
    path = tmp_path / "requests.jsonl"
    path.write_bytes(b'{"prompt": "fine"}\r\n\r\n' + line)
    with pytest.raises(UserError, match=f"line 3: .*{cause}"):
        read_requests(path, chat=chat)
