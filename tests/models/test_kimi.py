"""Kimi is DeepSeek V3 under other names, with a tokenizer that is its own Python code."""

import json

import pytest

from ascend_ray.errors import UserError
from ascend_ray.gateway.text.tokenizer import Tokenizer
from tests.support import checkpoints
from tests.support.harness import Harness, assert_parity

# K2's YaRN has no ramp, since its two betas are equal.
TEXT = checkpoints.COMMON | checkpoints.LATENT | {"n_group": 1, "topk_group": 1, "rms_norm_eps": 1e-5}
TEXT["rope_parameters"] = TEXT["rope_parameters"] | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale_all_dim": 1.0}
VISION = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}

# It does what the published one does towards its caller, with bytes for tokens in place of tiktoken's merges.
TOKENIZER = """
import logging

from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.tokenization_utils import PreTrainedTokenizer


class TikTokenTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}
    vocab_size = 256

    def __init__(self, vocab_file, **options):
        self.byte_encoder = bytes_to_unicode()
        self.byte_decoder = {piece: byte for byte, piece in self.byte_encoder.items()}
        super().__init__(**options)

    def get_vocab(self):
        return dict(self.byte_decoder)

    def encode(self, text, **options):
        logging.getLogger(__name__).warning(f"Calling super().encode with {options}")
        return super().encode(text, **options)

    def _tokenize(self, text):
        return [self.byte_encoder[byte] for byte in text.encode()]

    def _convert_token_to_id(self, token):
        return self.byte_decoder[token]

    def _convert_id_to_token(self, index):
        return self.byte_encoder[index]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    from transformers import AutoModelForImageTextToText

    folder = tmp_path_factory.mktemp("kimi")
    settings = {"text_config": TEXT, "vision_config": VISION, "projection_hidden_size": 8, "tie_word_embeddings": False}
    checkpoints.random_model("kimi_k25", settings, AutoModelForImageTextToText).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"architectures": ["KimiK25ForConditionalGeneration"]}
    (folder / "config.json").write_text(json.dumps(config))
    own = {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}
    own |= {"tokenizer_class": "TikTokenTokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(own))
    (folder / "tokenization_kimi.py").write_text(TOKENIZER)
    (folder / "tiktoken.model").touch()
    return folder


def test_the_text_half_matches_transformers(folder, monkeypatch):
    from transformers import AutoModelForImageTextToText

    whole = AutoModelForImageTextToText.from_pretrained(folder, experts_implementation="eager").eval()
    monkeypatch.setattr("tests.support.harness.reference_model", lambda *_: whole)
    engine = Harness(folder, max_num_batched_tokens=64)
    assert_parity(folder, engine.generate([[5], list(range(150))], max_tokens=6, logprobs=3, prompt_logprobs=3))
    [notice] = engine.info.notices
    assert "vision_tower.*" in notice


def test_its_tokenizer_is_not_replaced_by_one_that_splits_words_otherwise(folder):
    with pytest.raises(UserError, match="allow it with --trust-remote-code"):
        Tokenizer.load(folder, trust_remote_code=False)


def test_its_tokenizer_does_not_warn_of_every_prompt(folder, caplog):
    tokenizer = Tokenizer.load(folder, trust_remote_code=True)
    assert (tokenizer.encode("Hi", add_special_tokens=False), caplog.messages) == ([72, 105], [])
