from speech_llm.data.cache import Indexer, open_index
from speech_llm.data.selection import Corpus
from speech_llm.data.sources import expand
from speech_llm.data.tokenizer import read_tokenizer
from speech_llm.formats.config import read_config


def flags(data, folder):
    values = {
        "config": "tiny",
        "train_data": data / "corpus",
        "cv_data": data / "corpus",
        "qwen_pretrain_path": data / "qwen",
        "model_dir": folder,
        "max_frames_in_batch": 110,
        "max_epoch": 2,
        "warmup_steps": 2,
        "save_per_step": 3,
        "comet_disabled": True,
    }
    return [word for name, value in values.items() for word in (f"--{name}", str(value))]


def corpus_of(source, qwen, cache, recipe=None):
    paths = Indexer(read_tokenizer(qwen), True, cache).build(expand(str(source), "the test"))
    return Corpus(open_index(paths), recipe or read_config("tiny").recipe, 400)
