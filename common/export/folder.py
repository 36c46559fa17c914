"""The flags by which an exported folder also gets a GGUF file and a Modelfile. It imports no torch."""

from __future__ import annotations

import shutil
from dataclasses import dataclass
from pathlib import Path

from common.cli import log
from common.cli.flags import option
from common.models.hf_folder import ModelFolder

KINDS = ("f16", "bf16", "q8_0")
FILES = ("Modelfile", *(f"model-{kind}.gguf" for kind in KINDS))


@dataclass(frozen=True)
class GgufFlags:
    """For llama.cpp and Ollama."""

    gguf: str | None = option(None, "Adds a GGUF file with weights of this type, and a Modelfile.", choices=KINDS)
    check: bool = option(True, "Check the GGUF's ids and a greedy reply in llama-server, if that is installed.")

    @property
    def file_name(self) -> str:
        return f"model-{self.gguf}.gguf"


def add_gguf(folder: Path, flags: GgufFlags) -> None:
    """Converts the Hugging Face model in `folder`, if the flags ask for that."""
    if not flags.gguf:
        return
    from common.export.gguf_file import write_gguf
    from common.export.gguf_tokenizer import GgufTokenizer
    from common.export.modelfile import modelfile
    from common.models import hf

    model = ModelFolder.open(folder)
    config, _ = hf.read_config(folder)
    write_gguf(folder / flags.file_name, model, config, hf.read_weights(folder, config), flags.gguf)
    (folder / "Modelfile").write_text(modelfile(model, flags.file_name), encoding="utf-8")
    if GgufTokenizer(model).is_unigram:
        log.note("llama.cpp splits text by merging, so it cuts some words otherwise than this unigram tokenizer does.")


def check_gguf(folder: Path, flags: GgufFlags) -> None:
    """Runs the finished file in llama.cpp, beside the plain model in fp32."""
    if not flags.gguf or not flags.check:
        return
    from common.export import llama_cpp
    from common.models import hf
    from common.models.fused_decoder import load_decoder

    if not shutil.which(llama_cpp.SERVER):
        log.note(f"{llama_cpp.SERVER} is not on the PATH, so the GGUF file was not checked in llama.cpp.")
        return
    config, _ = hf.read_config(folder)
    decoder = load_decoder(config, hf.read_weights(folder, config))
    llama_cpp.check(folder / flags.file_name, flags.gguf, ModelFolder.open(folder), decoder)
