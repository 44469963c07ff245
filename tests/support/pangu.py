"""Pangu Pro MoE, for which transformers has no class: a small random checkpoint, and a naive float64 reference."""

import functools
import io
import json
import random
import string

import sentencepiece
import torch
from safetensors.torch import load_file, save_file

PIECES = 1000  # the model's vocabulary is padded beyond them
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "[unused9]", "[unused10]", "[unused16]", "[unused17]"]

CONFIG = {
    "architectures": ["PanguProMoEForCausalLM"],
    "model_type": "PanguProMoE",
    "auto_map": {
        "AutoConfig": "configuration_pangu_moe.PanguProMoEConfig",
        "AutoModelForCausalLM": "modeling_pangu_moe.PanguProMoEForCausalLM",
    },
    "vocab_size": 1003,
    "hidden_size": 72,
    "hidden_act": "silu",
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_experts": 15,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 22,
    "shared_expert_intermediate_size": 53,
    "mlp_only_layers": [1],
    "intermediate_size": 150,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 16000.0,
    "tie_word_embeddings": False,
    "torch_dtype": "float32",
    "bos_token_id": 1,
    "eos_token_id": SPECIAL_TOKENS.index("[unused10]"),
}

# A turn is [unused9], the role in Chinese, the text and [unused10]. There is always a system turn.
CHAT_TEMPLATE = (
    "{% set roles = {'system': '系统', 'user': '用户', 'assistant': '助手', 'tool': '工具'} %}"
    "{% set opening = [] if messages[0].role == 'system' else [{'role': 'system', 'content': ''}] %}"
    "{% for turn in opening + messages %}[unused9]{{ roles[turn.role] }}：{{ turn.content }}[unused10]{% endfor %}"
    "{% if add_generation_prompt %}[unused9]助手：{% endif %}"
)

# Behaves as Huawei's tokenization_openpangu.py does, including where that is awkward: the import path of
# transformers 4, a file name that starts with "./", a get_vocab() that is rebuilt on every call, special tokens of
# which only the named ones bypass SentencePiece, and a decode() whose second argument is not the base class's.
TOKENIZER_CODE = """
import itertools

import sentencepiece
from transformers.tokenization_utils import PreTrainedTokenizer


class PanguTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "./tokenizer.model"}

    def __init__(self, vocab_file, add_bos_token=True, **options):
        self.sp_model = sentencepiece.SentencePieceProcessor(model_file=vocab_file)
        super().__init__(**options)
        self.add_bos_token = add_bos_token

    @property
    def vocab_size(self):
        return len(self.sp_model)

    def get_vocab(self):
        return {self.sp_model.id_to_piece(i): i for i in range(self.vocab_size)} | self.added_tokens_encoder

    def _tokenize(self, text):
        return self.sp_model.encode_as_pieces(text)

    def _convert_token_to_id(self, token):
        return self.sp_model.piece_to_id(token)

    def _convert_id_to_token(self, index):
        return self.sp_model.id_to_piece(index)

    def convert_tokens_to_string(self, tokens):
        runs = itertools.groupby(tokens, self.all_special_tokens.__contains__)
        return "".join("".join(run) if special else self.sp_model.decode(list(run)) for special, run in runs)

    def decode(self, token_ids, spaces_between_special_tokens=False, **options):
        return super().decode(token_ids, spaces_between_special_tokens=spaces_between_special_tokens, **options)

    def build_inputs_with_special_tokens(self, first, second=None):
        return [self.sp_model.bos_id()] * self.add_bos_token + first + (second or [])
"""


def save(folder, changes=None):
    config = CONFIG | (changes or {})
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    for reference in CONFIG["auto_map"].values():
        module = reference.partition(".")[0]
        (folder / f"{module}.py").write_text(f"raise RuntimeError('{module} must never be imported')\n")
    _save_weights(folder, config)
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder, *, dummy_prefix=False):
    """With `dummy_prefix`, SentencePiece starts each text with a space, and drops that space when decoding."""
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=chance.randint(1, 6))) for _ in range(400)]
    words += ["the", "cat", "系统：", "用户：", "助手：", "你好", "世界"] * 20
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(chance.choices(words, k=10)) for _ in range(400)),
        model_writer=model,
        model_type="bpe",
        vocab_size=PIECES,
        byte_fallback=True,
        character_coverage=1.0,
        user_defined_symbols=SPECIAL_TOKENS[3:],
        add_dummy_prefix=dummy_prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    (folder / "tokenization_pangu.py").write_text(TOKENIZER_CODE)
    config = {
        "tokenizer_class": "PanguTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_pangu.PanguTokenizer", None]},
        "added_tokens_decoder": {
            i: {"content": token, "special": True, "normalized": False} for i, token in enumerate(SPECIAL_TOKENS)
        },
        "add_bos_token": True,
        "bos_token": "<s>",
        "eos_token": "[unused10]",
        "unk_token": "<unk>",
        "pad_token": "<unk>",
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def _save_weights(folder, config):
    generator, tensors = torch.Generator().manual_seed(0), {}
    hidden, experts = config["hidden_size"], config["num_experts"]
    kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]

    def add(name, *shape, mean=0.0, spread=0.3):
        tensors[name] = mean + spread * torch.randn(shape, generator=generator)

    def add_matrix(name, rows, columns):
        add(f"{name}.weight", rows, columns, spread=1.5 * columns**-0.5)

    def add_mlp(name, width):
        add_matrix(f"{name}.gate_proj", width, hidden)
        add_matrix(f"{name}.up_proj", width, hidden)
        add_matrix(f"{name}.down_proj", hidden, width)

    add_matrix("model.embed_tokens", config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        add(f"{layer}.input_layernorm.weight", hidden, mean=1.0)
        add(f"{layer}.post_attention_layernorm.weight", hidden, mean=1.0)
        for letter, rows in {"q": hidden, "k": kv_width, "v": kv_width, "o": hidden}.items():
            add_matrix(f"{layer}.self_attn.{letter}_proj", rows, hidden)
            add(f"{layer}.self_attn.{letter}_proj.bias", rows)
        if index in config["mlp_only_layers"]:
            add_mlp(f"{layer}.mlp", config["intermediate_size"])
            continue
        add_matrix(f"{layer}.mlp.gate", experts, hidden)
        add(f"{layer}.mlp.router_scale", 1, experts, mean=1.5, spread=0.5)
        add_mlp(f"{layer}.mlp.shared_expert", config["shared_expert_intermediate_size"])
        for expert in range(experts):
            add_mlp(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"])
    add("model.norm.weight", hidden, mean=1.0)
    add_matrix("lm_head", config["vocab_size"], hidden)

    shards = {name: f"model-{i % 2 + 1:05}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))


def reference_logprobs(folder, token_ids, dtype=torch.float64):
    """Row i holds the log-probabilities of the token that follows token_ids[i]."""
    return _load_reference(folder, dtype).logits(token_ids).double().log_softmax(-1)


class Reference:
    def __init__(self, folder, dtype):
        self.config = json.loads((folder / "config.json").read_text())
        shards = map(load_file, folder.glob("*.safetensors"))
        self.weights = {name: tensor.to(dtype) for shard in shards for name, tensor in shard.items()}

    def logits(self, token_ids):
        x = self.weights["model.embed_tokens.weight"][token_ids]
        for index in range(self.config["num_hidden_layers"]):
            layer = f"model.layers.{index}"
            feed_forward = self.mlp if index in self.config.get("mlp_only_layers", []) else self.experts
            x = x + self.attention(f"{layer}.self_attn", self.norm(f"{layer}.input_layernorm", x))
            x = x + feed_forward(f"{layer}.mlp", self.norm(f"{layer}.post_attention_layernorm", x))
        return self.linear("lm_head", self.norm("model.norm", x))

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T + self.weights.get(f"{name}.bias", 0)

    def norm(self, name, x):
        mean_square = x.square().mean(-1, keepdim=True)
        return x / (mean_square + self.config["rms_norm_eps"]).sqrt() * self.weights[f"{name}.weight"]

    def rotate(self, head):
        """Element i and element i + half make a complex number, which turns with the position."""
        length, half, dtype, head = head.shape[0], head.shape[1] // 2, head.dtype, head.double()
        speeds = self.config["rope_theta"] ** (-torch.arange(half, dtype=torch.float64) / half)
        turned = torch.complex(head[:, :half], head[:, half:]) * (1j * torch.arange(length)[:, None] * speeds).exp()
        return torch.cat([turned.real, turned.imag], -1).to(dtype)

    def attention(self, name, x):
        size = self.config["hidden_size"] // self.config["num_attention_heads"]
        queries, keys, values = (self.linear(f"{name}.{letter}_proj", x).split(size, -1) for letter in "qkv")
        future = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        heads = []
        for head, query in enumerate(queries):
            shared = head // (len(queries) // len(keys))
            scores = self.rotate(query) @ self.rotate(keys[shared]).T / size**0.5
            heads.append(scores.masked_fill(future, -torch.inf).softmax(-1) @ values[shared])
        return self.linear(f"{name}.o_proj", torch.cat(heads, -1))

    def mlp(self, name, x):
        gate = self.linear(f"{name}.gate_proj", x)
        return self.linear(f"{name}.down_proj", gate * gate.sigmoid() * self.linear(f"{name}.up_proj", x))

    def experts(self, name, x):
        """Every expert runs on every token, and counts where it is the likeliest of its group."""
        probabilities = self.linear(f"{name}.gate", x).softmax(-1)
        group_size = self.config["num_experts"] // self.config["num_experts_per_tok"]
        total = self.mlp(f"{name}.shared_expert", x)
        for expert in range(self.config["num_experts"]):
            first = expert - expert % group_size
            chosen = first + probabilities[:, first : first + group_size].argmax(-1) == expert
            weight = chosen * probabilities[:, expert] * self.weights[f"{name}.router_scale"][0, expert]
            total = total + weight[:, None] * self.mlp(f"{name}.experts.{expert}", x)
        return total


_load_reference = functools.cache(Reference)
