import pytest

from scripts.demos import speech_llm_data
from tests.speech_llm.helpers import flags
from tests.support import run


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A Qwen2 folder, an odd number of utterances in corpus/, and six others in cv/. Tests do not change it."""
    folder = tmp_path_factory.mktemp("speech") / "말 data"
    speech_llm_data.main(["--output_dir", str(folder), "--utterances", "23"])
    for number, text in enumerate(speech_llm_data.sentences(29)[23:], 24):
        speech_llm_data.write_utterance(
            folder / f"cv/{text}.wav", text, speech_llm_data.tokens_of(text, "low"), "low", number
        )
    return folder


@pytest.fixture(scope="session")
def trained(data, tmp_path_factory):
    """An unbroken run of two epochs, on one rank with two batches a step."""
    folder = tmp_path_factory.mktemp("speech-run")
    run("speech_llm.train", *flags(data, folder), "--accum_grad", 2)
    return folder
