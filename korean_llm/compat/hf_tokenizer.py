"""A SentencePiece model as the tokenizer files of a Llama folder."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors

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

    A model without byte pieces gets them appended, for the text that was <unk> in training. Without them llama.cpp
    cannot read a newline, and fine-tuning would teach <unk> in its place.
    """
    proto = pieces.proto()
    trainer_spec = proto.trainer_spec
    first_pieces = tuple(piece.piece for piece in proto.pieces[:4])
    if trainer_spec.model_type not in (trainer_spec.UNIGRAM, trainer_spec.BPE) or first_pieces != SPECIAL:
        raise UserError(f"{pieces.path}: only a unigram or BPE model that starts with {' '.join(SPECIAL)} is exported.")
    piece_types = type(proto).SentencePiece

    if not trainer_spec.byte_fallback:
        for byte in range(BYTES):
            proto.pieces.add(piece=f"<0x{byte:02X}>", score=0.0, type=piece_types.BYTE)
    trainer_spec.byte_fallback = True
    trainer_spec.vocab_size = len(proto.pieces)
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    (folder / "tokenizer.json").write_text(tokenizer_json(pieces, proto), encoding="utf-8")
    return len(proto.pieces)


def _is_text(piece: Any) -> bool:
    return piece.type in (piece.NORMAL, piece.USER_DEFINED)


def _unigram(proto: Any, byte_fallback: bool) -> models.Model:
    scores = [(piece.piece, piece.score if _is_text(piece) else UNMATCHABLE) for piece in proto.pieces]
    return models.Unigram(scores, unk_id=UNK, byte_fallback=byte_fallback)


def _bpe(proto: Any, byte_fallback: bool) -> models.Model:
    """SentencePiece joins any two neighbours that make a piece, the best score first. Here each such pair is listed."""
    ids = {piece.piece: number for number, piece in enumerate(proto.pieces)}
    scores = {piece.piece: piece.score for piece in proto.pieces if _is_text(piece)}
    merges = []
    for text in sorted(scores, key=scores.__getitem__, reverse=True):
        for cut in reversed(range(1, len(text))):  # in a run of one character, the longer part forms first
            if text[:cut] in scores and text[cut:] in scores:
                merges.append((text[:cut], text[cut:]))
    return models.BPE(ids, merges, unk_token=SPECIAL[UNK], fuse_unk=True, byte_fallback=byte_fallback)


def tokenizer_json(pieces: Pieces, proto: Any) -> str:
    """A tokenizer.json with the pieces of `proto`."""
    has_bytes = proto.trainer_spec.byte_fallback
    is_bpe = proto.trainer_spec.model_type == proto.trainer_spec.BPE
    tokenizer = Tokenizer(_bpe(proto, has_bytes) if is_bpe else _unigram(proto, has_bytes))
    tokenizer.normalizer = _normalizer(pieces, proto.normalizer_spec)
    leading_spaces = 1 if proto.normalizer_spec.add_dummy_prefix else 0
    strip = decoders.Strip(" ", left=leading_spaces, right=0)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), strip])
    special = [piece.piece for piece in proto.pieces if piece.type in (piece.CONTROL, piece.UNKNOWN)]
    tokenizer.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in special])
    if pieces.bos is not None:
        start = proto.pieces[pieces.bos].piece
        tokenizer.post_processor = processors.TemplateProcessing(f"{start} $A", special_tokens=[(start, pieces.bos)])
    return tokenizer.to_str(pretty=True)
