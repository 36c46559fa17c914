"""A SentencePiece model as the tokenizer files of a Llama folder."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers

from common.cli.errors import UserError
from korean_llm.data.tokenizer import SPECIAL, UNK, Pieces

BYTES = 256
# `tokenizers` matches byte and control pieces against the text, which SentencePiece never does.
# With this score, any other way to split the text wins.
UNMATCHABLE = -1e4


def _normalizer(pieces: Pieces, spec: Any) -> normalizers.Normalizer:
    """SentencePiece's normalisation as steps of the `tokenizers` library."""
    steps: list[Any] = []
    if pieces.needs_nfc:
        steps.append(normalizers.NFC())
    if "nfkc" in spec.name:  # the library applies the map below within one character, so it would not join jamo
        steps.append(normalizers.NFKC())
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z"), ""))
        steps.append(normalizers.Replace(Regex(" {2,}"), " "))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend("▁"))
    steps.append(normalizers.Replace(" ", "▁"))
    return normalizers.Sequence(steps)


def write_tokenizer(pieces: Pieces, folder: Path) -> int:
    """Writes tokenizer.json, which gives training's ids, and tokenizer.model. Returns the number of ids.

    A model without byte pieces gets them appended: llama.cpp cannot read a newline without them.
    """
    proto = pieces.proto()
    trainer_spec = proto.trainer_spec
    first_pieces = tuple(piece.piece for piece in proto.pieces[:4])
    if trainer_spec.model_type != trainer_spec.UNIGRAM or first_pieces != SPECIAL:
        raise UserError(f"{pieces.path}: only a unigram model that starts with {' '.join(SPECIAL)} can be exported.")
    piece_types = type(proto).SentencePiece

    if not trainer_spec.byte_fallback:
        for byte in range(BYTES):
            proto.pieces.add(piece=f"<0x{byte:02X}>", score=0.0, type=piece_types.BYTE)
    trainer_spec.byte_fallback = True
    trainer_spec.vocab_size = len(proto.pieces)
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    (folder / "tokenizer.json").write_text(tokenizer_json(pieces, proto), encoding="utf-8")
    return len(proto.pieces)


def tokenizer_json(pieces: Pieces, proto: Any) -> str:
    """A tokenizer.json with the pieces of `proto`. It falls back to bytes only if the model `pieces` does."""
    piece_types = type(proto).SentencePiece
    had_bytes = pieces.proto().trainer_spec.byte_fallback
    scores = []
    for piece in proto.pieces:
        is_text = piece.type in (piece_types.NORMAL, piece_types.USER_DEFINED)
        scores.append((piece.piece, piece.score if is_text else UNMATCHABLE))
    tokenizer = Tokenizer(models.Unigram(scores, unk_id=UNK, byte_fallback=had_bytes))
    tokenizer.normalizer = _normalizer(pieces, proto.normalizer_spec)
    leading_spaces = 1 if proto.normalizer_spec.add_dummy_prefix else 0
    strip = decoders.Strip(" ", left=leading_spaces, right=0)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), strip])
    tokenizer.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in SPECIAL])
    return tokenizer.to_str(pretty=True)
