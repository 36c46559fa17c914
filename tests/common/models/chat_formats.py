"""Chat templates in the manner of well-known ones, and small tokenizers to run them with."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

TEXTS = [
    "안녕하세요. 오늘 날씨는 맑습니다.",
    "질문: 봄은 언제 오나요? 답: 봄은 삼월에 옵니다.",
    "Hello there, be brief.\n\nFine.",
] * 3
SPECIALS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<|im_start|>", "<|im_end|>"]
TEMPLATES = {
    # The Korean original's: its markers are plain text.
    "korean": (
        "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}"
        "{{ eos_token if m.role == 'assistant' else '\n' }}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
    ),
    # No generation prompt, a space before the reply, and no system role.
    "inst": (
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'user' %}[INST] {{ m.content | trim }}[/INST]"
        "{% elif m.role == 'assistant' %} {{ m.content | trim }}{{ eos_token }}"
        "{% else %}{{ raise_exception('Only users and assistants speak here') }}{% endif %}{% endfor %}"
    ),
    # ChatML with a system prompt of its own, tools, and transformers' extensions.
    "chatml": """
{%- if messages[0].role != 'system' %}
<|im_start|>system
You are <small> & kind.{{ tools | tojson if tools }}<|im_end|>
{% endif %}
{% for m in messages %}
    {% if m.role == 'ignored' %}{% continue %}{% endif %}
<|im_start|>{{ m.role }}
{% generation %}{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>{% endgeneration %}

{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
""",
}
KINDS = ("bytes", "first", "prepend")


def small_tokenizer(kind):
    """A BPE: byte-level, or as SentencePiece with a space before the first word or after each special token."""
    tokenizer = Tokenizer(models.BPE())
    alphabet = [chr(code) for code in (10, *range(33, 127))]
    if kind == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    elif kind == "first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.decoder = decoders.Metaspace()
    specials = [AddedToken(text, special=True, normalized=False) for text in SPECIALS]
    trainer = trainers.BpeTrainer(
        vocab_size=340 if kind == "bytes" else 180,
        special_tokens=specials,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    return tokenizer


def chat_folder(folder, template, kind="bytes"):
    """A model folder without weights."""
    folder.mkdir(parents=True, exist_ok=True)
    small_tokenizer(kind).save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({**settings, "chat_template": template}))
    config = {"model_type": "llama", "vocab_size": 384, "max_position_embeddings": 512, "eos_token_id": 2}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
