"""What the loop is handed: the data, the model, and the weights that it starts from."""

from __future__ import annotations

import functools
import math
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from common.cli.flags import as_data
from common.cli.report_to import services
from common.formats.resume_state import State
from common.models import hf
from common.train.job import Job
from common.train.optim import Adam
from common.train.run import Run
from quintet_kernels import Plan
from speech_llm.data.cache import Indexer, open_index
from speech_llm.data.feed import EPOCH, Utterances
from speech_llm.data.selection import Corpus
from speech_llm.data.sources import expand
from speech_llm.formats import checkpoint, names
from speech_llm.formats.config import Lm, flat
from speech_llm.infer.loading import Setup
from speech_llm.models.model import SpeechModel
from speech_llm.report import comet_service, trackers_of
from speech_llm.settings import INDEX_WORKERS, Flags, Settings

TOKENS_A_SECOND = 25
SPEAKER_BYTES = 24  # that a block of the speaker encoder saves for each frame and channel


def _with_lm(setup: Setup, lm: Lm) -> Setup:
    return replace(setup, recipe=replace(setup.recipe, lm=lm))


def read_checkpoint(path: Path, setup: Setup, tell: Callable[[str], None] = lambda _: None) -> State:
    """Weights and counters; the run goes on with the next epoch."""
    theirs, epoch, step = names.read_file(path)
    recipe = _with_lm(setup, names.fitted(setup.recipe.lm, theirs)).recipe
    ours = names.to_ours(theirs, setup.qwen, recipe, path, tell)
    notes = checkpoint.ranking_notes(checkpoint.sidecar(path))
    return State(ours, step=step, position=(epoch + 1) * EPOCH, notes=notes)


def with_saved_speaker(run: Run, flags: Flags, setup: Setup) -> Setup:
    """The speaker encoder has the size of whatever the run starts from."""
    lm = setup.recipe.lm
    if before := run.recorded.get("identity"):
        lm = replace(lm, speaker_width=before["speaker_width"], speaker_blocks=before["speaker_blocks"])
    elif path := run.origin.checkpoint or flags.pretrained_model:
        lm = names.fitted(lm, names.read_file(path)[0])
    return _with_lm(setup, lm)


def open_corpus(run: Run, flags: Flags, name: str, setup: Setup) -> Corpus:
    """The data of the flag `name`. Rank 0 indexes it."""
    source, cache = getattr(flags, name), flags.cache_dir or run.folder / "cache"
    spare = Path(run.cleanup.enter_context(tempfile.TemporaryDirectory())) if run.options.dry_run else None
    indexer = Indexer(setup.tokenizer, setup.recipe.lm.use_speaker_encoder, cache, spare, INDEX_WORKERS)
    paths = run.group.on_main(lambda: indexer.build(expand(str(source), f"--{name}")))
    corpus = Corpus(open_index(paths), setup.recipe, setup.qwen.vocab_size)
    for line in corpus.report(source):
        run.log.info(line)
    return corpus


def _start(run: Run, setup: Setup) -> tuple[int, int]:
    """The step and position that the run goes on from."""
    if run.origin.record:
        return run.origin.record["step"], run.origin.record["position"]
    if run.origin.checkpoint:
        state = read_checkpoint(run.origin.checkpoint, setup, run.log.warn)
        run.log.warn(f"{run.origin.checkpoint} has no optimiser state: Adam starts anew, with the next epoch.")
        return state.step, state.position or 0
    return 0, 0


def _pretrained(run: Run, s: Settings, setup: Setup) -> dict[str, Tensor]:
    if path := s.flags.pretrained_model:
        return names.to_ours(names.read_file(path)[0], setup.qwen, setup.recipe, path, run.log.warn)
    qwen = hf.read_weights(s.config.needs_qwen(), setup.qwen)
    return {f"llm.{name}": x for name, x in qwen.items() if name != "head.weight"}


def make_job(run: Run, s: Settings, setup: Setup) -> Job:
    flags, recipe, qwen = s.flags, setup.recipe, setup.qwen
    lm, t, b = recipe.lm, recipe.train, recipe.batching
    if {lm.llm_input_size, lm.llm_output_size} - {None, qwen.width}:
        run.log.warn(f"llm_input_size and llm_output_size can only be Qwen's hidden_size, so {qwen.width} is used.")
    corpus = open_corpus(run, flags, "train_data", setup)
    feed = Utterances(corpus, recipe, run.micro_batches(1, t.accum_grad), flags.batch_pieces)
    if b.batch_type == "dynamic" and (over := (corpus.lengths * recipe.frames_per_token > b.max_frames_in_batch).sum()):
        run.log.warn(f"{over:,} utterances are longer than max_frames_in_batch; each gets a batch to itself.")
    step, position = _start(run, setup)
    rows, classes = len(corpus) / feed.batches, lm.speech_token_size + 3
    length = float((corpus.lengths + corpus.text_lengths).mean()) + 2 + lm.use_speaker_encoder

    def activations(plan: Plan, recompute: bool) -> int:
        speech_tokens = feed.most_speech / flags.batch_pieces
        tokens = int(speech_tokens * length / corpus.lengths.mean())
        total = qwen.activations(tokens, plan, recompute, classes, ragged=True)
        if lm.use_speaker_encoder:  # a crop is at most `max_length` seconds, and no longer than its clip
            most_rows = feed.most_rows / flags.batch_pieces
            seconds = min(most_rows * recipe.crop.max_length, speech_tokens / TOKENS_A_SECOND)
            frames = seconds * recipe.crop.num_crops * recipe.mel.sampling_rate / recipe.mel.hop_size
            total += int(frames * lm.speaker_blocks * lm.speaker_width * SPEAKER_BYTES)
        return total

    decay = 0.01 * (t.optim == "adamw") if t.weight_decay is None else t.weight_decay
    sizes = ("speech_token_size", "use_speaker_encoder", "spk_embed_dim", "speaker_width", "speaker_blocks")
    order = {"train_data": corpus.fingerprint, "seed": t.seed, "frames_per_token": recipe.frames_per_token}
    trackers = trackers_of(flags, run.log)
    board = flags.tensorboard_dir or run.folder / "tensorboard"
    return Job(
        build=functools.partial(SpeechModel, qwen, lm),
        blocks=lambda model: list(model.llm.layers),
        feed=feed,
        adam=Adam(recipe.rate, lambda name, x: decay, t.betas, t.eps, t.grad_clip, t.optim == "adamw"),
        steps=step + feed.steps_left(position),
        seed=t.seed,
        identity={**as_data(qwen, b), **{name: getattr(lm, name) for name in sizes}, **order},
        settings={**as_data(flags, s.options), **flat(recipe)},
        batch=f"{feed.per_step} x about {rows:,.1f} utterances = {feed.per_step * rows * length:,.0f} tokens a step",
        epochs=t.max_epoch,
        activations=activations,
        smaller_batch=f"--batch_pieces {2 * flags.batch_pieces}" if flags.batch_pieces < feed.most_rows else "",
        flops=qwen.flops(length, classes),
        pretrained=lambda: _pretrained(run, s, setup),
        loader_workers=flags.num_workers,
        board=board if "tensorboard" in trackers else None,
        services=services(trackers, comet_service(flags)),
        shapes=qwen.shapes(math.ceil(rows / flags.batch_pieces), math.ceil(length), classes=classes),
    )
