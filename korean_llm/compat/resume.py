"""What a run starts from and what it saves: its model's source, its extra state, and its checkpoints."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from common.cli.errors import UserError
from common.cli.log import Log
from common.data.token_file import described, tokenizer_path
from common.io import hub
from common.io.files import link, user_path
from common.io.tensors import Damaged
from common.models import hf_folder
from common.models.config import DecoderConfig
from common.resume.search import Record, Resume
from common.resume.state import MILESTONE, MILESTONE_STATE, State, open_state, read_record
from common.train.job import Job
from common.train.run import Run
from korean_llm.compat import checkpoint, grown, names
from korean_llm.data.fingerprint import Fingerprint, require_same
from korean_llm.data.opening import TrainingData
from korean_llm.data.tokenizer import USUAL_PLACES, Vocabulary, files_of, open_vocabulary, read_vocabulary, tokenizer_in
from korean_llm.settings import SIZES, Files, Model, PretrainSettings, Train

MAY_CHANGE = ("max_seq_len", "rope_theta", "dropout")  # of a model that is started from


def upgrade(record: Record) -> None:
    """Gives the resume state of an earlier release today's keys."""
    run = record["run"]
    record["notes"].setdefault("train_data", run["identity"]["train_data"])
    if "checksums" not in record["notes"]:  # its two sets were never compared
        record["notes"]["keeps_its_split"] = True
    for flag in ("train_data", "val_data"):  # they held only the first file, which says nothing of today's list
        if not isinstance(run["settings"].get(flag), list):
            run["settings"].pop(flag, None)


def how(files: Files) -> Resume:
    """--resume may name the run's own folder. That means no checkpoint, as a rerun goes on anyway."""
    given = files.resume
    if given and given.resolve() == files.checkpoint_dir.resolve():
        given = None
    if given and (given / "config.json").is_file() and not (given / "train_state.pt").is_file():
        raise UserError(
            f"--resume {given} is a Hugging Face folder, which has no optimizer state. "
            "--init_from starts from weights alone."
        )
    located = checkpoint.locate(given) if given else None
    return Resume(checkpoint.folder_of(files.checkpoint_dir), checkpoint.checked_progress, located, upgrade)


@dataclass(frozen=True)
class Base:
    """The model that --init_from names. A run records this, so a rerun needs neither the flag nor the files."""

    name: str  # the hub id, or the full path that the flag gave
    folder: str  # the one that held the weights
    model: Model  # with this run's context
    te: bool  # it has TransformerEngine's layout
    hf_config: dict[str, Any] | None  # its config.json, if it came from Hugging Face
    extension: str | None = None  # the tokenizer.json with which the run extends its vocabulary
    first_new_id: int = 0

    @property
    def tokenizer_folder(self) -> Path:
        return Path(self.extension).parent if self.extension else Path(self.folder)


@dataclass(frozen=True)
class StartingModel:
    model: Model
    te: bool  # its checkpoints have TransformerEngine's layout
    base: Base | None = None

    @property
    def config(self) -> DecoderConfig:
        return names.decoder_config(self.model, self.te, self.base.hf_config if self.base else None)

    def read_weights(self) -> Mapping[str, Tensor]:
        """The first weights of a new run. Without a base there are none, and all are random."""
        if not self.base:
            return {}
        folder = Path(self.base.folder)
        _, weights, _ = checkpoint.read_model(folder)
        return grown.with_new_rows(weights, folder, Path(self.base.extension)) if self.base.extension else weights


def _full_name(init_from: str) -> str:
    return init_from if hub.is_hub_id(init_from) else str(user_path(init_from).resolve())


def _find_base(init_from: str) -> Base:
    name = _full_name(init_from)
    folder = hf_folder.locate(name) if hub.is_hub_id(name) else checkpoint.locate(Path(name))
    if not ((folder / "config.json").is_file() or (folder / "config.yaml").is_file()):
        raise UserError(f"--init_from {init_from} has no config.json, config.yaml or checkpoint-N folder.")
    model, te, hf_config = checkpoint.describe(folder)
    return Base(name=name, folder=str(folder), model=model, te=te, hf_config=hf_config)


def _with_extension(base: Base, settings: PretrainSettings) -> Base:
    """The base with room for the new pieces, if the token files were made with an extension of its tokenizer."""
    found = grown.find_extension(Path(base.folder), settings)
    if not found:
        return base
    vocabulary, first_new_id = found
    rows = max(base.model.vocab_size, vocabulary.size)
    return replace(
        base,
        model=replace(base.model, vocab_size=rows),
        hf_config=base.hf_config and {**base.hf_config, "vocab_size": rows},
        extension=str(vocabulary.path.absolute()),
        first_new_id=first_new_id,
    )


def _with_settings(base: Base, settings: PretrainSettings, log: Log) -> Base:
    """The base under the user's keys that leave its weights' shapes alone. A config's count only if it is its own."""
    sizes = {key: getattr(base.model, key) for key in SIZES}
    for key, value in settings.model_flags.items():
        if sizes.get(key, value) != value:
            raise UserError(f"--{key} is {value}, but the weights of {base.name} have {sizes[key]}.")
    given = dict(settings.model_flags)
    if all(settings.model_keys.get(key) in (None, size) for key, size in sizes.items()):
        given = {**settings.model_keys, **given}
    else:
        log.info(f"The config's model section describes another model than {base.name}, and is not used.")
    changes = {key: value for key, value in given.items() if key in MAY_CHANGE}
    return replace(base, model=replace(base.model, use_fp8=settings.model.use_fp8, **changes))


def _vocab_size(run: Run, settings: PretrainSettings) -> int:
    """As given; else as the resumed run has it; else the tokenizer's, where the token files record that."""
    resumed = run.resumed
    if settings.vocab_size_is_given:
        return settings.model.vocab_size
    if resumed.state:
        return resumed.identity.get("vocab_size", settings.model.vocab_size)
    if resumed.checkpoint:
        return checkpoint.describe(resumed.checkpoint)[0].vocab_size
    sizes = [described(path).get("vocab_size") for path in (*settings.train_paths, *settings.val_paths)]
    if not all(isinstance(size, int) for size in sizes):
        return settings.model.vocab_size
    return max(sizes)  # type: ignore[type-var,return-value]


def starting_model(run: Run, settings: PretrainSettings) -> StartingModel:
    """A resumed run keeps the base that it began with, and TransformerEngine's layout once it has resumed that."""
    init_from = settings.files.init_from
    resumed = run.resumed
    saved = resumed.extra_state.get("base")
    base = None
    if saved:
        base = Base(**{**saved, "model": Model(**saved["model"])})
    elif init_from and not resumed.path:
        base = _with_extension(_find_base(init_from), settings)
    if init_from and (base is None or base.name != _full_name(init_from)):
        raise UserError(
            f"--init_from {init_from} starts a new run, but {resumed.path} is of one that began with "
            f"{base.name if base else 'random weights'}. Choose another --checkpoint_dir, or go on without the flag."
        )
    if settings.train.new_rows_steps and not (base and base.extension):
        raise UserError("--new_rows_steps needs --init_from, and token files of `tokenizer --extend` for that model.")
    if base:
        base = _with_settings(base, settings, run.log)
        return StartingModel(base.model, base.te, base)
    te = checkpoint.describe(resumed.checkpoint)[1] if resumed.checkpoint else resumed.extra_state.get("te", False)
    return StartingModel(replace(settings.model, vocab_size=_vocab_size(run, settings)), te)


def _tokenizer_record(run: Run, settings: PretrainSettings, base: Base | None) -> dict[str, str]:
    """Checks that the token files and the model share a tokenizer, and returns its fingerprint's record."""
    resumed = run.resumed
    if base and base.extension and not resumed.path:
        of_model = Fingerprint.of_tokenizer(read_vocabulary(Path(base.extension)))
    elif base and not resumed.path:
        of_model = checkpoint.tokenizer_of(Path(base.folder))
    else:
        of_model = Fingerprint.of_record(resumed.extra_state, resumed.path)
    prints = [of_model, *map(Fingerprint.of_token_file, (*settings.train_paths, *settings.val_paths))]
    distinct = {(one.file, one.pieces): one for one in prints}
    for first, second in itertools.combinations(distinct.values(), 2):
        require_same(first, second, run.log.warn)
    return next((one.record for one in prints if one.record), {})


def _advise_on_a_longer_run(run: Run, train: Train) -> None:
    """A wsd run that is made longer after its decay has begun can go back to where that began."""
    step = run.resumed.step
    decay_start = run.resumed.extra_state.get("decay_start", step)
    milestone = run.folder / checkpoint.name_of(decay_start)
    if run.resumed.state and decay_start < min(step, train.decay_start) and milestone.exists():
        run.log.warn(f"The decay began after step {decay_start}. To go on without a jump, add `--resume {milestone}`.")


def extra_state(
    run: Run, settings: PretrainSettings, train: Train, start: StartingModel, data: TrainingData
) -> dict[str, Any]:
    """The JSON that the run saves about its model, its data and its schedule."""
    extra = {"te": start.te, **data.extra_state, **_tokenizer_record(run, settings, start.base)}
    if data.validation:  # so that `evaluate` can cut the same windows
        extra["val_windows"] = {"eos": data.sampler.eos, "tokens": train.val_tokens}
    if start.base:
        extra["base"] = asdict(start.base)
    if train.lr_schedule == "wsd":
        _advise_on_a_longer_run(run, train)
        extra["decay_start"] = train.decay_start
    return extra


def _with_muon_state(run: Run, path: Path, state: State) -> State:
    """A checkpoint cannot hold Muon's state. A milestone has it beside its files, and a run for its newest steps."""
    for folder in (path / MILESTONE_STATE, path.resolve().parent / "resume" / f"step-{state.step}"):
        if not folder.is_dir():
            continue
        try:
            record = read_record(folder, verify=True)
        except Damaged as error:
            run.log.warn(str(error))
            continue
        if record["run"]["optimizer"] == "muon" and record["notes"].get("loss") == state.extra_state.get("loss"):
            return replace(open_state(folder), extra_state=state.extra_state)
    return state


def checkpoint_reader(run: Run, start: StartingModel, data: TrainingData) -> Callable[[Path], State]:
    def read(path: Path) -> State:
        state = checkpoint.read(path, start.model)
        if run.options.optimizer == "muon":
            state = _with_muon_state(run, path, state)
        if state.position and not data.position:
            run.log.info(f"{path} was trained on another token file, so this one is read from its first epoch's start.")
        return replace(state, position=data.position)

    return read


def _base_tokenizer_files(run: Run, base: Base | None) -> dict[str, bytes]:
    """The tokenizer that came with the base model. The run's own checkpoints have it, should the base be gone."""
    if base is None:
        return {}
    source_folder = run.resumed.source_folder
    own = list(checkpoint.folder_of(source_folder).numbered()) if source_folder else []
    for folder in filter(None, (run.resumed.checkpoint, *reversed(own), base.tokenizer_folder)):
        files = checkpoint.with_context(folder, base.model.max_seq_len).tokenizer_files() if folder.is_dir() else {}
        if files:
            return {name: content for name, content in files.items() if "/" not in name}  # a checkpoint is flat
    return {}


def own_tokenizer(run: Run, settings: PretrainSettings, start: StartingModel) -> Vocabulary | None:
    """The tokenizer of the run's token files: that of --tokenizer, or else the first that is known to be theirs."""
    made_with = [Fingerprint.of_token_file(path) for path in (*settings.train_paths, *settings.val_paths)]
    if settings.files.tokenizer:
        vocabulary = open_vocabulary(settings.files.tokenizer)
        for of_file in made_with:
            require_same(Fingerprint.of_tokenizer(vocabulary), of_file, run.log.warn)
        if vocabulary.size > start.model.vocab_size:
            raise UserError(f"{vocabulary.path} has {vocabulary.size} ids, but the model has {start.model.vocab_size}.")
        return vocabulary

    source_folder = run.resumed.source_folder
    folders = [run.resumed.checkpoint, checkpoint.folder_of(source_folder).newest() if source_folder else None]
    folders += [start.base.tokenizer_folder if start.base else None, *USUAL_PLACES]
    paths = [*(tokenizer_in(folder) for folder in folders if folder), *map(tokenizer_path, settings.train_paths)]
    for path in dict.fromkeys(path for path in paths if path and path.is_file()):
        with contextlib.suppress(UserError):  # it was not asked for, so a damaged one is only passed over
            vocabulary = read_vocabulary(path)
            if Fingerprint.of_tokenizer(vocabulary).pieces in {of_file.pieces for of_file in made_with}:
                return vocabulary
    if settings.scorecard:
        raise UserError(
            "the scorecard needs the token files' tokenizer, which was not found. Name it with --tokenizer."
        )
    return None


class CheckpointWriter:
    """Writes the original's checkpoint folders, and prunes the old ones."""

    def __init__(self, run: Run, job: Job, train: Train, start: StartingModel, tokenizer: Vocabulary | None) -> None:
        self.run = run
        self.optimizer = job.optimizer
        self.train = train
        self.model = start.model
        self.tokenizer_files = _base_tokenizer_files(run, start.base) or (files_of(tokenizer) if tokenizer else {})
        if not self.tokenizer_files:
            run.log.info("The token files' tokenizer was not found, so checkpoints carry none. --tokenizer names it.")

    def writer(self, numbered: bool, best: bool) -> Callable[[State], None]:
        """For `Trainer.save`. A checkpoint that is both numbered and the best shares its files between the names."""
        run = self.run

        def write(state: State) -> None:
            names = [checkpoint.name_of(state.step)] * numbered + [checkpoint.BEST] * best
            path, *links = (run.folder / name for name in names)
            for taken in (path, *links):
                if taken.exists() and not (taken / "train_state.pt").exists():  # something else of the user's
                    taken.rename(run.archive.place(taken))
            files = dict(self.tokenizer_files)
            if numbered and self.train.is_milestone(state.step):
                files[MILESTONE] = b""
            checkpoint.write(path, state, self.model, self.train, self.optimizer, files)
            for other in links:
                link(path, other, leave_out=[MILESTONE])
            checkpoint.prune(run.folder, keep=self.train.keep_checkpoints, spare=run.resumed.given)
            for saved in (path, *links):
                run.log.info(f"Saved {saved}")

        return write
