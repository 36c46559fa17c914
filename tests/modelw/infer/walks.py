"""Songs from made-up logits in place of a model's, to take the grammar down paths that a model rarely would."""

import numpy as np
import torch

from modelw.infer.decoding import Composer
from modelw.infer.grammar import PASS
from modelw.infer.prompts import Decoding

UNTRUNCATED = {"temperature": 1, "top_k": 0, "top_p": 1}


def taste(encoding, seed):
    """Logits with their own liking for each kind of token, so that some songs crowd and some rush."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(0, 1, len(encoding))
    for ids in encoding.blocks.values():
        logits[ids] += rng.uniform(-3, 3) - np.log(len(ids))
    logits[encoding.block("DUR")] -= np.arange(len(encoding.block("DUR"))) * rng.uniform(0, 0.1)
    return torch.tensor(logits, dtype=torch.float32)


def walk(encoding, request, logits=None, window=128, contexts=None, programs=None, **how):
    """Stands in for the engine. `contexts` gets what the model would have read before each token."""
    composer = Composer(None, encoding, window, Decoding(**{**UNTRUNCATED, **how}))
    composer.trained_programs = programs
    logits = taste(encoding, request.seed) if logits is None else logits
    dialogue = composer._song(request)
    reply = None
    while True:
        try:
            asked = dialogue.send(reply)
        except StopIteration as end:
            return end.value
        reply = []
        while len(reply) < asked.max_new_tokens and PASS not in reply[-1:]:
            assert len(asked.prompt) + len(reply) < window
            if contexts is not None:
                contexts.append([*asked.prompt, *reply])
            reply.append(asked.choose(logits() if callable(logits) else logits))


def sounding(notes, tick):
    return sum(note.start <= tick < note.end for note in notes)
