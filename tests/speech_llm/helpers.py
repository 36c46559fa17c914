from quintet_kernels import Plan
from speech_llm.compat.config import read_config
from speech_llm.data.cache import Indexer, open_index
from speech_llm.data.selection import Utterances
from speech_llm.data.sources import expand
from speech_llm.data.tokenizer import read_tokenizer
from speech_llm.infer.loading import model_with, read_model


def flags(data, folder):
    values = {
        "config": "tiny",
        "train_data": data / "corpus",
        "cv_data": data / "cv",
        "qwen_pretrain_path": data / "qwen",
        "model_dir": folder,
        "max_frames_in_batch": 110,
        "max_epoch": 2,
        "warmup_steps": 2,
        "save_per_step": 3,
        "comet_disabled": True,
    }
    return [word for name, value in values.items() for word in (f"--{name}", str(value))]


def corpus_of(source, qwen, cache, hparams=None):
    paths = Indexer(read_tokenizer(qwen), True, cache).build(expand(str(source), "the test"))
    return Utterances(open_index(paths), hparams or read_config("tiny").hparams, 400)


def open_model(path, config=None):
    """The fused model, which generation needs, and its setup."""
    weights, setup = read_model(path, None, config)
    return model_with(weights, setup, Plan()), setup
