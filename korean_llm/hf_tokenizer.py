"""A SentencePiece model as the tokenizer files of a Llama folder."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers

from common.errors import UserError
from korean_llm.vocabulary import SPECIAL, UNK, Pieces

BYTES = 256
# The library matches byte and control pieces against the text, which SentencePiece never does. This score loses.
UNMATCHABLE = -1e4


def _normalizer(pieces: Pieces, spec: Any) -> normalizers.Normalizer:
    steps: list[Any] = [normalizers.NFC()] if pieces.needs_nfc else []
    if "nfkc" in spec.name:  # the library applies the map below within one character, so it would not join jamo
        steps.append(normalizers.NFKC())
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend("▁"))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])


def write_tokenizer(pieces: Pieces, folder: Path) -> int:
    """Writes tokenizer.json, which gives training's ids, and tokenizer.model. Returns the number of ids.

    A model without byte pieces gets them appended: llama.cpp cannot read a newline without them.
    """
    proto = pieces.proto()
    if (
        proto.trainer_spec.model_type != proto.trainer_spec.UNIGRAM
        or tuple(p.piece for p in proto.pieces[:4]) != SPECIAL
    ):
        raise UserError(f"{pieces.path}: only a unigram model that starts with {' '.join(SPECIAL)} can be exported.")
    kinds, had_bytes = type(proto).SentencePiece, proto.trainer_spec.byte_fallback
    for byte in range(0 if had_bytes else BYTES):
        proto.pieces.add(piece=f"<0x{byte:02X}>", score=0.0, type=kinds.BYTE)
    proto.trainer_spec.byte_fallback, proto.trainer_spec.vocab_size = True, len(proto.pieces)
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())

    scores = [(p.piece, p.score if p.type in (kinds.NORMAL, kinds.USER_DEFINED) else UNMATCHABLE) for p in proto.pieces]
    tokenizer = Tokenizer(models.Unigram(scores, UNK, had_bytes))
    tokenizer.normalizer = _normalizer(pieces, proto.normalizer_spec)
    strip = decoders.Strip(" ", int(proto.normalizer_spec.add_dummy_prefix), 0)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), strip])
    tokenizer.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in SPECIAL])
    tokenizer.save(str(folder / "tokenizer.json"))
    return len(scores)
