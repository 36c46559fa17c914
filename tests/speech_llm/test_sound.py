"""From recordings to a wav and a word error rate, with a tiny random Mimi and a tiny random Whisper."""

import json
import os
import shutil
import subprocess
import sys
import types

import pytest
import soundfile
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers.pre_tokenizers import ByteLevel

from common.cli.errors import UserError
from common.data.token_files import origin_of, read_wave, recording_checksum
from common.models.mimi import Mimi
from scripts.demos.speech_llm_data import sentences, write_hum
from speech_llm import evaluate, generate, prepare, train
from speech_llm.data.sources import expand
from speech_llm.data.tokenizer import encode
from speech_llm.infer.decoding import GREEDY, Prompt, Speaker, rules_of
from speech_llm.infer.listening import Scorer, reference_voices, references
from speech_llm.models.whisper import Whisper, basic_normal_form
from tests.speech_llm.helpers import flags, open_model
from tests.support import ROOT, losses, run
from tests.tiny_mimi import write_mimi

CPU = torch.device("cpu")
FRAME = 1920  # samples


def words(*values):
    return [str(value) for value in values]


@pytest.fixture(scope="module")
def mimi(tmp_path_factory):
    return write_mimi(tmp_path_factory.mktemp("mimi"))


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    import transformers as hf

    folder = tmp_path_factory.mktemp("whisper")
    names = [*sorted(ByteLevel.alphabet()), "<|endoftext|>", "<|startoftranscript|>", "<|notimestamps|>"]
    tokenizer = hf.WhisperTokenizer(vocab={name: number for number, name in enumerate(names)}, merges=[])
    hf.WhisperProcessor(hf.WhisperFeatureExtractor(), tokenizer).save_pretrained(folder)
    (folder / "normalizer.json").write_text('{"colour": "color"}')
    ids = dict(bos_token_id=256, eos_token_id=256, pad_token_id=256, decoder_start_token_id=257)
    sizes = dict(encoder_layers=1, decoder_layers=1, encoder_attention_heads=1, decoder_attention_heads=1)
    config = hf.WhisperConfig(vocab_size=259, d_model=8, encoder_ffn_dim=8, decoder_ffn_dim=8, **sizes, **ids)
    model = hf.WhisperForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig(is_multilingual=False, no_timestamps_token_id=258, **ids)
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def corpus(mimi, tmp_path_factory):
    """Seven recordings in LJSpeech's layout, prepared."""
    folder = tmp_path_factory.mktemp("lj")
    texts = sentences(7)
    for number in range(len(texts)):
        write_hum(folder / f"wavs/LJ-{number}.wav", "low", 0.3 + 0.1 * number, number, rate=22050)
    (folder / "metadata.csv").write_text("".join(f"LJ-{number}|{text}\n" for number, text in enumerate(texts)))
    codec = ("--codec", "mimi", "--codec_model", mimi)
    prepare.main(
        words("--config", "tiny", "--data", folder / "metadata.csv", "--output_dir", folder, *codec, "--cv_share", 0.4)
    )
    return folder


def training(corpus, mimi, folder):
    data = ("--train_data", corpus / "train.list", "--cv_data", corpus / "cv.list", "--model_dir", folder)
    model = ("--config", "tiny", "--model_size", "tiny", "--codec", "mimi", "--codec_model", mimi)
    return words(*data, *model, "--max_epoch", 2, "--max_frames_in_batch", 130, "--comet_disabled")


@pytest.fixture(scope="module")
def spoken(corpus, mimi, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mimi-run")
    train.main([*training(corpus, mimi, folder), "--audio_samples", "2"])
    return folder


@pytest.mark.parametrize("books", [1, 2, 4])
def test_tokens_are_mimis_own_codes_whatever_the_batch(mimi, books):
    codec = Mimi(str(mimi), books, CPU)
    waves = [torch.randn(3 * FRAME), torch.randn(5 * FRAME + 7), torch.randn(900)]
    together = codec.encode(waves)
    assert [len(tokens) for tokens in together] == [3 * books, 6 * books, books]
    assert all(tokens.equal(codec.encode([wave])[0]) for tokens, wave in zip(together, waves))
    from transformers import MimiModel

    plain = MimiModel.from_pretrained(mimi)
    codes = plain.encode(waves[0][None, None], num_quantizers=books).audio_codes
    assert len(codes.unique()) > 1
    assert together[0].tolist() == [2048 * book + codes[0, book, frame] for frame in range(3) for book in range(books)]
    assert codec.decode(together[0].tolist()).equal(plain.decode(codes).audio_values[0, 0])


def test_a_long_wave_passes_in_pieces_with_the_result_of_one_pass(mimi):
    from transformers import MimiModel

    codec, plain = Mimi(str(mimi), 4, CPU), MimiModel.from_pretrained(mimi)
    wave = torch.randn(150 * FRAME, generator=torch.Generator().manual_seed(0))
    [ours], [theirs] = (
        [part for part in model.modules() if type(part).__name__ in ("ConvEncoder", "MimiEncoder")]
        for model in (codec.model, plain)
    )
    with torch.no_grad():
        torch.testing.assert_close(ours(wave[None, None]), theirs(wave[None, None]), rtol=1e-4, atol=1e-4)
        codes = plain.encode(wave[None, None], num_quantizers=4).audio_codes
        [tokens] = codec.encode([wave])
        assert (tokens % 2048).view(-1, 4).T.tolist() == codes[0].tolist()
        expected = plain.decode(codes).audio_values[0, 0]
    torch.testing.assert_close(codec.decode(tokens.tolist()), expected, rtol=1e-4, atol=1e-4)


def test_a_token_dir_leaves_the_corpus_alone(mimi, tmp_path, capfd):
    for speaker, voice in enumerate(("low", "high", "low")):  # one file name in three folders
        write_hum(tmp_path / f"corpus/{speaker}/clip.wav", voice, 0.5, speaker)
        (tmp_path / f"corpus/{speaker}/clip.txt").write_text("abc")
    before = sorted(tmp_path.glob("corpus/**/*"))
    places = ("--data", tmp_path / "corpus", "--output_dir", tmp_path / "lists", "--token_dir", tmp_path / "tokens")
    for made in (3, 0):
        prepare.main(words("--config", "mimi", "--codec_model", mimi, *places, "--overwrite"))
        assert f"Made {made} token files" in capfd.readouterr().err
    assert sorted(tmp_path.glob("corpus/**/*")) == before
    codec = Mimi(str(mimi), 2, CPU)
    listed = [item for name in ("train", "cv") for item in expand(str(tmp_path / f"lists/{name}.list"), "the test")]
    assert len(listed) == 3
    for item in listed:
        assert torch.load(item.token_path).equal(codec.encode([read_wave(item.wav, codec)])[0])
        assert origin_of(item.token_path) == (recording_checksum(item.wav), codec.checksum, "mimi2")


def test_prepare_goes_on_where_it_stopped(corpus, mimi, tmp_path, capfd):
    report = json.loads((corpus / "report.json").read_text())
    assert (report["usable"], report["speakers"], report["not_25_tokens_a_second"]) == (7, 1, 0)
    copy = shutil.copytree(corpus, tmp_path / "copy")
    (copy / "wavs/LJ-3_mimi2.pt").unlink()
    torch.save(torch.arange(18), copy / "wavs/LJ-4_mimi2.pt")
    command = words("--config", "mimi", "--data", copy / "metadata.csv", "--output_dir", copy, "--codec_model", mimi)
    command.append("--overwrite")
    prepare.main(command)
    out, err = capfd.readouterr()
    assert "Made 1 token files" in err and json.loads(out)["problems"] == {"tokens of another codec": 1}
    assert torch.load(copy / "wavs/LJ-3_mimi2.pt").equal(torch.load(corpus / "wavs/LJ-3_mimi2.pt"))
    prepare.main([*command, "--codebooks", "4"])
    assert json.loads(capfd.readouterr().out)["not_50_tokens_a_second"] == 0
    assert len(torch.load(copy / "wavs/LJ-0_mimi4.pt")) == 16


def test_samples_reach_the_tracker_and_leave_training_and_resuming_alone(corpus, mimi, spoken, tmp_path):
    board = EventAccumulator(str(spoken / "tensorboard")).Reload()
    assert board.Tags()["audio"] == ["CV/sample_0", "CV/sample_1"]
    events = board.Audio("CV/sample_1")
    assert [event.length_frames for event in events] == [
        soundfile.info(spoken / f"samples/step_{event.step}_1.wav").frames for event in events
    ]
    assert len(events) == 2
    train.main([*training(corpus, mimi, tmp_path), "--max_epoch", "1"])
    train.main(training(corpus, mimi, tmp_path))
    assert losses(tmp_path) == losses(spoken) and not (tmp_path / "samples").exists()


def test_the_preset_for_voices_starts_from_mimis_vectors_and_resumes_exactly(corpus, mimi, tmp_path):
    for folder, stops in (("whole", [2]), ("stopped", [1, 2])):
        for epochs in stops:
            preset = ["--config=mimi_voices", "--codebooks=2"]
            train.main([*training(corpus, mimi, tmp_path / folder), *preset, f"--max_epoch={epochs}"])
    assert losses(tmp_path / "stopped") == losses(tmp_path / "whole")
    embedding = torch.load(tmp_path / "whole/init.pt")["speech_embedding.weight"]
    assert embedding.std().item() == pytest.approx(1, abs=0.1)
    for rows, vectors in zip(embedding.split(2048), Mimi(str(mimi), 2, CPU).code_vectors()):
        distances = torch.stack([torch.pdist(rows[:200]), torch.pdist(vectors[:200])])
        assert distances.corrcoef()[0, 1] > 0.9


@pytest.mark.exhaustive
def test_samples_on_two_sharded_ranks(corpus, mimi, tmp_path):
    run("speech_llm.train", *training(corpus, mimi, tmp_path), "--audio_samples", 1, "--engine", "fsdp", ranks=2)
    assert len(list(tmp_path.glob("samples/*.wav"))) == 2


@pytest.mark.parametrize("eos_bias", [50, -50])
def test_the_books_take_turns_and_speech_ends_on_a_whole_frame(spoken, eos_bias):
    model, setup = open_model(spoken, config="tiny")  # the run's codec outlasts another config
    model.llm_decoder.bias.data[7] = 40  # unmasked, the first book would speak at every turn
    model.llm_decoder.bias.data[4096] = eos_bias
    for how in (lambda speaker: speaker.say([1, 2, 3]), lambda speaker: speaker.stream([[1], [2, 3]])):
        tokens = list(how(Speaker(model, GREEDY, rules_of(setup.hparams))))
        assert set(tokens[::2]) == {7} and min(tokens[1::2]) >= 2048 and len(tokens) % 2 == 0
        assert len(tokens) <= 4 if eos_bias > 0 else len(tokens) == 60


def test_a_file_of_texts_becomes_wavs_with_the_tokens_of_one_by_one(corpus, spoken, tmp_path, capfd):
    def say(*more):
        generate.main(words("--checkpoint", spoken, "--reference", corpus / "wavs/LJ-0.wav", "--seed", 3, *more))
        return [json.loads(line) for line in capfd.readouterr().out.splitlines()]

    (tmp_path / "texts").write_bytes("\ufeffab\r\n\r\nc\r\nde. f!\r\n".encode())
    batched = say(
        "--text_file", tmp_path / "texts", "--split_over", 4, "--batch_size", 3, "--output", tmp_path / "x.wav"
    )
    alone = [say("--text", text)[0] for text in ("ab", "c", "de.", "f!")]
    assert batched == [alone[0], alone[1], alone[2] + alone[3]]
    for line, tokens in zip((1, 3, 4), batched):
        sound = soundfile.info(tmp_path / f"x_000{line}.wav")
        assert (sound.format, sound.samplerate, sound.frames) == ("WAV", 24000, len(tokens) // 2 * FRAME)
    say("--text", "c", "--output", tmp_path / "c.FLAC")
    assert soundfile.info(tmp_path / "c.FLAC").format == "FLAC"
    say("--text", "c", "--output", tmp_path / "c.wav")
    assert (tmp_path / "c.wav").read_bytes() == (tmp_path / "x_0003.wav").read_bytes()


@pytest.mark.parametrize(
    ("before", "text", "read", "more"),
    [("a b ", " c", "a b c", ()), ("a b", "c\nd", "a b c d", ("--stream",)), ("你好。", "再见", "你好。再见", ())],
)
def test_a_prompt_is_its_recordings_tokens_and_its_text_with_a_space(corpus, spoken, capfd, before, text, read, more):
    clip = corpus / "wavs/LJ-2.wav"
    prompt = ("--prompt_wav", clip, "--prompt_text", before)
    generate.main(words("--checkpoint", spoken, *prompt, "--text", text, *more))
    model, setup = open_model(spoken)
    ids = encode(setup.tokenizer, read)
    cut = len(encode(setup.tokenizer, before.strip()))
    voice = generate.voice_of(model, setup.hparams, clip)
    prompt = Prompt(voice, ids[:cut], torch.load(corpus / "wavs/LJ-2_mimi2.pt").tolist())
    speaker = Speaker(model, setup.hparams.sampling, rules_of(setup.hparams))
    expected = speaker.stream([ids[cut:]], prompt) if more else speaker.say(ids[cut:], prompt)
    assert json.loads(capfd.readouterr().out) == list(expected)


def test_the_voice_is_judged_against_other_recordings_of_each_speaker(tmp_path):
    names = ["low_0", "high_1", "low_2", "low_3", "high_4"]
    for number, name in enumerate(names):
        write_hum(tmp_path / f"{name}.wav", name.split("_")[0], 0.5, number)

    class Corpus(list):
        speakers = [name.split("_")[0] for name in names]

    corpus = Corpus({"wav": tmp_path / f"{name}.wav", "audio": None} for name in names)
    assert references(corpus, range(5)) == [2, 4, 3, 0, 1]

    def decode(tokens):
        return torch.from_numpy(soundfile.read(corpus[tokens[0]]["wav"], dtype="float32")[0])

    recogniser = types.SimpleNamespace(transcribe=lambda wave: "a", normalize=str)
    scorer = Scorer(types.SimpleNamespace(decode=decode, sample_rate=24000), recogniser, tmp_path / "heard")
    scorer.voices = reference_voices(corpus, range(5))
    for number, speaker in enumerate(corpus.speakers):
        scorer.add("a", generated=[0], recorded=[number], speaker=speaker)  # a model with only the low voice
    result = scorer.finish()
    assert (result["voice_accuracy"], result["voice_accuracy_floor"], result["voices"]) == (3 / 5, 1, 2)


def test_evaluate_speaks_decodes_and_transcribes(corpus, spoken, whisper, tmp_path, capfd):
    data = ("--data", corpus / "metadata.csv", "--wer_utterances", 2, "--output_dir", tmp_path)
    evaluate.main(words("--checkpoint", spoken, *data, "--wer", "--whisper", whisper))
    result = json.loads(capfd.readouterr().out)
    assert result["wer"] >= 1 and result["wer_floor"] >= 1 and result["wer_words"] == 2
    rows = [json.loads(line) for line in (tmp_path / "transcripts.jsonl").read_text().splitlines()]
    assert [row["text"] for row in rows] == [sentences(7)[0], sentences(7)[3]]
    assert soundfile.info(tmp_path / "0001_floor.wav").frames == 4 * FRAME

    # What it wrote is replaced only when asked for, and a file of another kind never.
    again = words("--checkpoint", spoken, *data, "--wer", "--whisper", whisper)
    with pytest.raises(UserError, match="add --overwrite"):
        evaluate.main(again)
    (tmp_path / "0002.wav").write_text("notes")
    with pytest.raises(UserError, match="0002.wav exists, and is not of the kind"):
        evaluate.main([*again, "--overwrite"])


def test_errors_are_counted_over_all_words_in_their_normal_form(mimi, whisper, tmp_path):
    heard = iter(["1, 2, 3.", "123", "The color of", "the colour, red"])
    normalize = Whisper(str(whisper), "en", CPU).normalize
    recogniser = types.SimpleNamespace(transcribe=lambda wave: next(heard), normalize=normalize)
    scorer = Scorer(Mimi(str(mimi), 2, CPU), recogniser, tmp_path)
    for text in ("one two three", "The colour is red."):
        scorer.add(text, [0, 2048], [0, 2048])
    result = scorer.finish()
    assert (result["wer"], result["wer_floor"], result["wer_words"]) == (2 / 7, 1 / 7, 7)
    assert result["wer_words_right"] == 5


def test_mistakes_are_named(data, trained, corpus, mimi, whisper, spoken, tmp_path):
    torch.save(torch.tensor([1, 2048, 2]), tmp_path / "half.pt")
    speak = ("--checkpoint", spoken, "--text", "a")
    wav = ("--output", tmp_path / "a.wav")
    score = ("--checkpoint", spoken, "--data", corpus / "cv.list")
    for command, arguments, message in [
        (
            generate,
            (*speak, "--prompt_text=a", "--prompt_tokens", tmp_path / "half.pt"),
            "not the tokens of Mimi with 2",
        ),
        (generate, (*speak, "--prompt_tokens", tmp_path / "half.pt"), "Give its words in --prompt_text"),
        (generate, (*speak, "--prompt_wav", corpus / "wavs/LJ-0.wav", "--prompt_text= "), "Give its words"),
        (generate, (*speak, "--prompt_text=a"), "Give that in --prompt_wav"),
        (generate, (*speak, "--prompt_text=a", "--prompt_tokens=me.wav"), "Give it as --prompt_wav"),
        (generate, (*speak, "--prompt_text=a", "--prompt_wav", tmp_path / "half.pt"), "cannot be read as audio"),
        (generate, (*speak, *wav, "--codec_model", tmp_path), "cannot be loaded.*--codec_model"),
        (generate, (*speak, "--output", tmp_path / "a.mp3"), "must end in .pt"),
        (generate, (*speak, "--text_file", tmp_path / "half.pt"), "either --text or --text_file"),
        (evaluate, (*score, "--greedy"), "no effect without --wer"),
        (evaluate, (*score, "--wer", "--whisper", whisper, "--language", "ko"), "knows en"),
        (evaluate, ("--checkpoint", trained, "--data", data / "corpus", "--wer"), "--wer needs sound"),
        (train, (*flags(data, tmp_path / "a"), "--audio_samples", 1), "--audio_samples needs sound"),
        (train, (*flags(data, tmp_path / "b"), "--codebooks", 4), "Add --codec mimi"),
        (train, (*training(corpus, mimi, tmp_path / "c"), "--codebooks", 3), "the same --codec and --codebooks"),
    ]:
        with pytest.raises(UserError, match=message):
            command.main(words(*arguments))
    with pytest.raises(UserError, match="has 4 books"):
        Mimi(str(mimi), 8, CPU)


COSYVOICE = """
import torch, types
class CosyVoice2:
    sample_rate = 24000
    def __init__(self, folder):
        self.frontend = types.SimpleNamespace(frontend_vc=lambda *_: {"source_speech_token": None})
        self.model = types.SimpleNamespace(tts=self.tts)
    def tts(self, source_speech_token):
        yield {"tts_speech": torch.zeros(1, 960 * source_speech_token.shape[1])}
"""


def test_the_cosyvoice_script_against_a_stand_in(data, tmp_path, monkeypatch, capfd):
    from scripts import cosyvoice_wavs

    (tmp_path / "cosyvoice/cli").mkdir(parents=True)
    (tmp_path / "cosyvoice/cli/cosyvoice.py").write_text(COSYVOICE)
    (tmp_path / "third_party/Matcha-TTS/matcha").mkdir(parents=True)
    folders = ("--cosyvoice", tmp_path, "--model", tmp_path, "--tokens", data / "corpus", "--output_dir", tmp_path)
    monkeypatch.setattr(sys, "argv", words("script", *folders, "--voice", data / "low.wav"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit):
        cosyvoice_wavs.main()
    assert "lacks cosyvoice2.yaml, flow.pt" in capfd.readouterr().err
    for name in cosyvoice_wavs.MODEL_FILES:
        (tmp_path / name).touch()
    cosyvoice_wavs.main()
    tokens = torch.load(data / "corpus/low_00000_fsq.pt")
    assert soundfile.info(tmp_path / "low_00000_fsq.wav").frames == 960 * len(tokens)
    with pytest.raises(SystemExit):
        cosyvoice_wavs.main()
    assert "add --overwrite" in capfd.readouterr().err


def demo(folder, **env):
    env = {**os.environ, "PYTHON": sys.executable, "QUINTET_NO_VENV": "1", **env}
    command = ["bash", ROOT / "scripts/demo.sh", "speech_llm", folder]
    return subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("flite"), reason="needs the program flite")
def test_whisper_understands_the_demos_model(tmp_path):
    [result] = [json.loads(line) for line in demo(tmp_path).splitlines() if '"wer_floor"' in line]
    assert result["voice_accuracy"] >= 0.9 and list(tmp_path.glob("*/woman.wav"))
    assert result["wer_words_right"] > result["wer_words"] / 2  # an untrained model gets none right
    if result["wer"] > 0.15:
        pytest.xfail(f"{result['wer']:.0%} word errors miss the goal of 15%; the floor is {result['wer_floor']:.0%}")


@pytest.mark.slow
def test_without_downloads_the_demo_ends_with_tokens(tmp_path):
    out = demo(tmp_path, HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path / "empty"))
    assert "can make no sound" in out and '"faced", high: [' in out


def tokenised(folder, mimi, capfd):
    command = ("--config", "mimi", "--data", folder, "--output_dir", folder / "lists", "--codec_model", mimi)
    prepare.main(words(*command, "--overwrite", "--max_bad_share", 1))
    return capfd.readouterr().err


def test_tokens_are_made_again_for_another_recording_or_codec(corpus, mimi, spoken, tmp_path, capfd):
    from transformers import MimiModel

    folder = tmp_path / "clips"
    for name in "abc":
        write_hum(folder / f"{name}.wav", "low", 0.5, ord(name))
        (folder / f"{name}.txt").write_text("abc")
    assert "Made 3 token files" in tokenised(folder, mimi, capfd)
    assert "Made 0 token files" in tokenised(folder, mimi, capfd)

    # A new take of the same length; and one of another length, under a token file that records no origin.
    write_hum(folder / "a.wav", "high", 0.5, 0)
    write_hum(folder / "b.wav", "high", 3, 0)
    torch.save(torch.load(folder / "b_mimi2.pt"), folder / "b_mimi2.pt")
    (folder / ".partial-12345678-a_mimi2.pt").touch()
    score = words("--checkpoint", spoken, "--data", folder)
    with pytest.raises(UserError, match="2 of 3 utterances.*tokens of another recording"):
        evaluate.main(score)
    assert "Made 2 token files" in tokenised(folder, mimi, capfd) and not list(folder.glob(".partial-*"))
    wave = torch.from_numpy(soundfile.read(folder / "a.wav", dtype="float32")[0])
    assert torch.load(folder / "a_mimi2.pt").equal(Mimi(str(mimi), 2, CPU).encode([wave])[0])

    other = MimiModel.from_pretrained(mimi)
    next(other.encoder.parameters()).data += 0.1
    other.save_pretrained(tmp_path / "other")
    assert "Made 3 token files" in tokenised(folder, tmp_path / "other", capfd)
    with pytest.raises(UserError, match="other codec weights"):
        evaluate.main(score)
    with pytest.raises(UserError, match="other codec weights"):
        train.main([*training(corpus, mimi, tmp_path / "run"), "--cv_data", str(folder)])
    speak = ("--checkpoint", spoken, "--text", "a", "--output", tmp_path / "a.wav")
    with pytest.raises(UserError, match="is another codec"):
        generate.main(words(*speak, "--codec_model", tmp_path / "other"))


def test_sound_that_the_conversion_would_spoil_is_handled_or_named(mimi, tmp_path, capfd):
    voice = 0.5 * torch.sin(torch.arange(12000) ** 1.3 / 100)
    clips = {"mono": voice, "miswired": torch.stack([voice, -voice], 1), "silent": 0 * voice, "unscaled": voice * 2**15}
    for name, wave in clips.items():
        soundfile.write(tmp_path / f"{name}.wav", wave.numpy(), 24000, "FLOAT")
        (tmp_path / f"{name}.txt").write_text("abc")
    err = tokenised(tmp_path, mimi, capfd)
    assert torch.load(tmp_path / "miswired_mimi2.pt").equal(torch.load(tmp_path / "mono_mimi2.pt"))
    assert "silent.wav is silent" in err and "unscaled.wav has samples of 16,384 times full scale" in err
    assert len(list(tmp_path.glob("*.pt"))) == 2


def test_vowel_signs_stay_in_their_words():
    assert basic_normal_form("मुझे किताब, पढ़नी है। [noise]").split() == ["मुझे", "किताब", "पढ़नी", "है"]
    assert basic_normal_form("Ça VA? (rires)").split() == ["ça", "va"]
