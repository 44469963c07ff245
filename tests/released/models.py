"""Tiny random models with a tokenizer of bytes, so that nothing is downloaded."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

TEMPLATE = "{% for m in messages %}\n{{ m.role }}: {{ m.content }}{% endfor %}"
LLAMA = {
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": 256,
}
WHISPER = {"vocab_size": 262 + 1501, "d_model": 16, "max_target_positions": 32, "pad_token_id": 256} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 1), ("ffn_dim", 16))
}
SPEECH_TOKENS = {"eos_token_id": 256, "bos_token_id": 256, "decoder_start_token_id": 257}


def generator(folder):
    return _save(transformers.LlamaForCausalLM, LLAMA, folder, ["<think>", "</think>", "<tool_call>", "</tool_call>"])


def classifier(folder):
    return _save(transformers.LlamaForSequenceClassification, LLAMA | {"num_labels": 1}, folder)


def transcriber(folder):
    marks = [f"<|{name}|>" for name in ("startoftranscript", "en", "transcribe", "translate", "notimestamps")]
    _save(transformers.WhisperForConditionalGeneration, WHISPER | SPEECH_TOKENS, folder, marks)
    transformers.GenerationConfig(
        **SPEECH_TOKENS,
        lang_to_id={"<|en|>": 258},
        task_to_id={"transcribe": 259, "translate": 260},
        no_timestamps_token_id=261,
        suppress_tokens=list(range(257, 261)),
        max_initial_timestamp_index=1,
    ).save_pretrained(folder)
    return folder


def _save(kind, settings, folder, marks=()):
    model, random = kind(kind.config_class(**settings)), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            spread = 1.5 * weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.3
            weight.normal_("norm.weight" in name, spread, generator=random)
    model.save_pretrained(folder)
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|endoftext|>", *marks])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|endoftext|>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder
