"""Builds the Job: the data, the model with the weights that it starts from, and the optimiser."""

from __future__ import annotations

import functools
import math
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from common.cli.errors import UserError
from common.cli.flags import as_data
from common.cli.report_to import services
from common.formats.resume_state import State
from common.models import hf, lora
from common.train.job import Job
from common.train.optim import Adam
from common.train.run import Run
from quintet_kernels import Plan
from speech_llm.data.cache import FORMAT, Indexer, open_index
from speech_llm.data.feed import EPOCH, Utterances
from speech_llm.data.selection import Corpus
from speech_llm.data.sources import expand
from speech_llm.data.tokenizer import read_tokenizer
from speech_llm.formats import checkpoint, names
from speech_llm.formats.choices import COSYVOICE_TOKENS_PER_SECOND
from speech_llm.formats.config import Lm, Recipe, flat
from speech_llm.infer.loading import Setup, tell_of_other_tokenizer
from speech_llm.models.model import SpeechModel
from speech_llm.report import comet_service, trackers_of
from speech_llm.settings import INDEX_WORKERS, Flags, Settings
from speech_llm.tuning import Tuning

TOKENS_A_SECOND = COSYVOICE_TOKENS_PER_SECOND
SPEAKER_BYTES = 24  # of activations in a block of the speaker encoder, per frame and channel


def _with_lm(setup: Setup, lm: Lm) -> Setup:
    return replace(setup, recipe=replace(setup.recipe, lm=lm))


def read_checkpoint(path: Path, setup: Setup, tell: Callable[[str], None] = lambda _: None) -> State:
    """The weights and counters of a .pt file; the run goes on with the next epoch. `tell` is given any warnings."""
    theirs, epoch, step = names.read_file(path)
    recipe = _with_lm(setup, names.fitted(setup.recipe.lm, theirs)).recipe
    ours = names.to_ours(theirs, setup.qwen, recipe, path, tell)
    notes = checkpoint.ranking_notes(checkpoint.sidecar(path))
    return State(ours, step=step, position=(epoch + 1) * EPOCH, notes=notes)


def with_saved_speaker(run: Run, flags: Flags, setup: Setup) -> Setup:
    """`setup`, with the speaker encoder's sizes taken from the state or checkpoint that the run starts from."""
    lm = setup.recipe.lm
    identity = run.recorded.get("identity")
    path = run.origin.checkpoint or flags.pretrained_model
    if identity:
        lm = replace(lm, speaker_width=identity["speaker_width"], speaker_blocks=identity["speaker_blocks"])
    elif path:
        tensors, _, _ = names.read_file(path)
        lm = names.fitted(lm, tensors)
    return _with_lm(setup, lm)


def index_format(run: Run) -> int:
    """A resumed run reads its data by the rules that it began with. Release 0.1.0 kept no note of them."""
    return run.notes.get("index_format", 1) if run.recorded else FORMAT


def with_run_tokenizer(run: Run, s: Settings, setup: Setup) -> Setup:
    """`setup` with the tokenizer as this run reads it. Warns if the weights that it starts from had another."""
    folder = s.config.tokenizer or s.config.qwen  # None for a size preset that reads bytes
    if index_format(run) == 1 and folder:
        run.log.warn(
            "This run goes on reading its data as it began: with cut WAVs, and without MP3s of unstated length, "
            "transcripts not named .txt, or added_tokens.json. A new --model_dir with --checkpoint reads it anew."
        )
        setup = replace(setup, tokenizer=read_tokenizer(folder, added_tokens=False))
    weights = run.origin.checkpoint or s.flags.pretrained_model
    if run.origin.state:
        tell_of_other_tokenizer(run.origin.state.parent.parent, setup.tokenizer, folder, run.log.warn)
    elif weights:
        tell_of_other_tokenizer(weights.parent, setup.tokenizer, folder, run.log.warn)
    return setup


def open_corpus(run: Run, flags: Flags, name: str, setup: Setup) -> Corpus:
    """The data of the flag `name`. Rank 0 indexes it."""
    source = getattr(flags, name)
    scratch = None
    if run.options.dry_run:  # a dry run adds nothing to the cache
        scratch = Path(run.cleanup.enter_context(tempfile.TemporaryDirectory()))
    indexer = Indexer(
        tokenizer=setup.tokenizer,
        keep_audio=setup.recipe.lm.use_speaker_encoder,
        cache=flags.cache_dir or run.folder / "cache",
        spare=scratch,
        workers=INDEX_WORKERS,
        index_format=index_format(run),
        codec=setup.recipe.codec,
    )
    paths = run.group.on_main(lambda: indexer.build(expand(str(source), f"--{name}")))
    corpus = Corpus(open_index(paths), setup.recipe, setup.qwen.vocab_size)
    for line in corpus.report(source):
        run.log.info(line)
    return corpus


def _resume_point(run: Run, setup: Setup) -> tuple[int, int]:
    """The step and position that the run goes on from."""
    if run.origin.record:
        return run.origin.record["step"], run.origin.record["position"]
    if run.origin.checkpoint:
        state = read_checkpoint(run.origin.checkpoint, setup, run.log.warn)
        run.log.warn(f"{run.origin.checkpoint} has no optimiser state: Adam starts anew, with the next epoch.")
        return state.step, state.position or 0
    return 0, 0


def _pretrained(run: Run, settings: Settings, setup: Setup) -> dict[str, Tensor]:
    """The weights of a new run: --pretrained_model's, none for a size preset, or else Qwen's without its text head."""
    path = settings.flags.pretrained_model
    if path:
        tensors, _, _ = names.read_file(path)
        return names.to_ours(tensors, setup.qwen, setup.recipe, path, run.log.warn)
    if setup.recipe.backbone.model_size:
        return {}
    qwen = hf.read_weights(settings.config.needs_qwen(), setup.qwen)
    return {f"llm.{name}": tensor for name, tensor in qwen.items() if name != "head.weight"}


def choose_tuning(run: Run, settings: Settings, setup: Setup) -> Tuning | None:
    """What LoRA trains and what it leaves; None if every weight trains."""
    flags = settings.flags
    if flags.train_type != "lora":
        return None
    if run.origin.checkpoint:
        raise UserError(
            f"{run.folder} has no resume state, and {run.origin.checkpoint} holds no adapters. "
            "Pass it as --pretrained_model, with a new --model_dir."
        )
    start = _pretrained(run, settings, setup)
    fresh = set()
    if flags.pretrained_model:
        stored, _, _ = names.read_file(flags.pretrained_model)
        if not any(name.startswith(names.ENCODER) for name in stored):  # stock CosyVoice has none
            fresh = {"speaker_encoder", "spk_embed_affine_layer"}
    return Tuning.of(flags, setup.qwen, setup.recipe.lm, start, fresh)


def _adam(recipe: Recipe) -> Adam:
    train_conf = recipe.train
    is_adamw = train_conf.optim == "adamw"
    default_decay = 0.01 if is_adamw else 0.0
    weight_decay = default_decay if train_conf.weight_decay is None else train_conf.weight_decay
    return Adam(
        rate=recipe.rate,
        decay=lambda name, param: weight_decay,
        betas=train_conf.betas,
        eps=train_conf.eps,
        clip=train_conf.grad_clip,
        decoupled=is_adamw,
    )


def _identity(setup: Setup, corpus: Corpus) -> dict[str, Any]:
    """What a resumed run must match: the model's sizes, the data and its order."""
    recipe = setup.recipe
    identity = dict(as_data(setup.qwen, recipe.batching))
    for name in ("speech_token_size", "use_speaker_encoder", "spk_embed_dim", "speaker_width", "speaker_blocks"):
        identity[name] = getattr(recipe.lm, name)
    identity["train_data"] = corpus.fingerprint
    identity["seed"] = recipe.train.seed
    identity["frames_per_token"] = recipe.frames_per_token
    return identity


def make_job(run: Run, s: Settings, setup: Setup, tuning: Tuning | None = None) -> Job:
    """Everything that the shared loop needs for a run with the settings `s`."""
    flags = s.flags
    recipe = setup.recipe
    qwen = setup.qwen
    lm = recipe.lm
    tuning = tuning or choose_tuning(run, s, setup)
    if any(size not in (None, qwen.width) for size in (lm.llm_input_size, lm.llm_output_size)):
        run.log.warn(f"llm_input_size and llm_output_size can only be Qwen's hidden_size, so {qwen.width} is used.")

    # The data.
    corpus = open_corpus(run, flags, "train_data", setup)
    feed = Utterances(corpus, recipe, run.micro_batches(1, recipe.train.accum_grad), flags.batch_pieces)
    if recipe.batching.batch_type == "dynamic":
        too_long = (corpus.lengths * recipe.frames_per_token > recipe.batching.max_frames_in_batch).sum()
        if too_long:
            run.log.warn(f"{too_long:,} utterances are longer than max_frames_in_batch; each gets a batch to itself.")
    step, position = _resume_point(run, setup)

    # Sizes for the estimates of memory and FLOPs.
    mean_rows = len(corpus) / feed.batches
    classes = lm.speech_token_size + 3
    mean_length = float((corpus.lengths + corpus.text_lengths).mean()) + 2  # SOS and TASK
    if lm.use_speaker_encoder:
        mean_length += 1  # SPK
    step_tokens = feed.per_step * mean_rows * mean_length

    def activation_bytes(plan: Plan, recompute: bool) -> int:
        speech_tokens = feed.most_speech / flags.batch_pieces
        tokens = int(speech_tokens * mean_length / corpus.lengths.mean())
        total = qwen.activations(tokens, plan, recompute, classes, ragged=True)
        if tuning:
            total += lora.activation_bytes(qwen, tuning.spec, tokens, recompute)
        if lm.use_speaker_encoder:  # a crop is at most `max_length` seconds, and no longer than its clip
            most_rows = feed.most_rows / flags.batch_pieces
            seconds = min(most_rows * recipe.crop.max_length, speech_tokens / recipe.codec.tokens_per_second)
            frames = seconds * recipe.crop.num_crops * recipe.mel.sampling_rate / recipe.mel.hop_size
            total += int(frames * lm.speaker_blocks * lm.speaker_width * SPEAKER_BYTES)
        return total

    trackers = trackers_of(flags, run.log)
    tensorboard_dir = flags.tensorboard_dir or run.folder / "tensorboard"
    job = Job(
        build=functools.partial(SpeechModel, qwen, lm),
        blocks=lambda model: list(model.llm.layers),
        feed=feed,
        adam=_adam(recipe),
        steps=step + feed.steps_left(position),
        seed=recipe.train.seed,
        identity=_identity(setup, corpus),
        settings={**as_data(flags, s.options), **flat(recipe)},
        batch=f"{feed.per_step} x about {mean_rows:,.1f} utterances = {step_tokens:,.0f} tokens a step",
        epochs=recipe.train.max_epoch,
        activations=activation_bytes,
        smaller_batch=f"--batch_pieces {2 * flags.batch_pieces}" if flags.batch_pieces < feed.most_rows else "",
        flops=qwen.flops(mean_length, classes),
        pretrained=lambda: _pretrained(run, s, setup),
        loader_workers=flags.num_workers,
        board=tensorboard_dir if "tensorboard" in trackers else None,
        services=services(trackers, comet_service(flags)),
        shapes=qwen.shapes(math.ceil(mean_rows / flags.batch_pieces), math.ceil(mean_length), classes=classes),
        graphs=True,
    )
    if not tuning:
        return job
    return replace(
        job,
        build=tuning.build,
        identity={**job.identity, **tuning.identity()},
        flops=job.flops * lora.FLOPS_SHARE,
        pretrained=tuning.first_weights,
        frozen=tuning.frozen,
        banner=(*job.banner, f"LoRA: {tuning.spec.describe()}"),
    )
