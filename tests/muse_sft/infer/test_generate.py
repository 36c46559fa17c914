"""Multi-turn generation, and the codec's files."""

import json

import pytest
import torch

import muse_sft
from common.cli.errors import Halt, UserError
from common.infer.kv_cache import KVCache
from common.io.tensors import save_safetensors
from common.models.hf_folder import ModelFolder
from muse_sft import codes, generate
from muse_sft.data.music import section_faults
from muse_sft.data.template import EMPTY_THINK
from muse_sft.infer.prompts import Prompter
from tests.muse_sft.helpers import MODEL, call, chat, edited_model, greedy, inspected, weights, write_rows

SONGS = [
    {"id": "노래", **chat("[Intro]", "old text", "[Verse 1] " * 30, "", "[Outro]", None)},
    {"messages": [{"role": "system", "content": "Sing."}, {"role": "user", "content": "[Intro]"}]},
    chat("[Chorus]", "", "[Bridge]", ""),
    chat("[Chorus]", "", "[Bridge]", ""),
]


def sing(folder, *flags, songs=SONGS):
    folder.mkdir(exist_ok=True)
    places = ("--input_path", write_rows(folder / "in.jsonl", songs), "--log_path", folder / "error.log")
    call(generate, "--ckpt_dir", MODEL, "--output_dir", folder, *places, "--max_new_tokens", 8, *flags)
    return (folder / "generate_multi_model.jsonl").read_text(encoding="utf-8")


def parsed(text):
    return [json.loads(line) for line in text.split("\n")[:-1]]


def test_batches_with_a_kept_cache_equal_whole_forward_passes(tmp_path, monkeypatch):
    fed, prefill = [], KVCache.prefill
    monkeypatch.setattr(
        KVCache, "prefill", lambda self, x: fed.extend(len(one) + 1 for one in x.values()) or prefill(self, x)
    )
    text = sing(tmp_path, "--batch_size", 3, "--repetition_penalty", 1)
    folder, model, prompts = ModelFolder.open(str(MODEL)), muse_sft.load(MODEL), []
    prompter, songs = Prompter.of(folder), parsed(text)
    assert '"id": "노래"' in text and [len(song["messages"]) for song in songs] == [6, 3, 4, 4]
    for messages in (song["messages"] for song in songs):
        for at in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
            prompts.append(prompter.prompt({}, messages[:at]))
            new = []
            while len(new) < 8 and not set(new) & set(folder.stop_ids):
                new.append(int(model(torch.tensor([prompts[-1] + new]))[0, -1].argmax()))
            assert messages[at]["content"] == prompter.encoder.decode(new).strip()
    assert len(fed) == len(prompts) and sum(fed) <= sum(map(len, prompts)) - len(prompts[1])
    assert "in.jsonl:2: section 1 is malformed: it was cut at --max_new_tokens" in (tmp_path / "error.log").read_text()


def test_sampling_depends_on_the_seed_and_not_on_the_batch(tmp_path):
    text = sing(tmp_path / "a", "--temperature", 1)
    assert text == sing(tmp_path / "b", "--temperature", 1, "--batch_size", 1)
    assert text != sing(tmp_path / "c", "--temperature", 1, "--seed", 1) and parsed(text)[2] != parsed(text)[3]


def test_a_rerun_generates_only_what_is_missing(tmp_path):
    lines = sing(tmp_path, "--temperature", 1).split("\n")
    kept = json.dumps(chat("[Chorus]", "kept", "[Bridge]", "kept"))
    output = tmp_path / "generate_multi_model.jsonl"
    output.write_text(f"{lines[0]}\n__VLLM_FAIL__{{}}\n{kept}\n{lines[3][:20]}", encoding="utf-8")
    assert sing(tmp_path, "--temperature", 1).split("\n") == [*lines[:2], kept, *lines[3:]]
    before = output.read_bytes()
    with pytest.raises(UserError, match="--temperature was 1"):
        sing(tmp_path)
    with pytest.raises(UserError, match="jsonl:1: this song is not in --input_path"):
        sing(tmp_path, "--temperature", 1, songs=SONGS[1:])
    assert output.read_bytes() == before


def test_a_failed_song_fails_the_command_and_is_tried_again(tmp_path):
    with pytest.raises(Halt, match="1 songs failed"):
        sing(tmp_path / "a", "--max_model_len", 100)
    assert len(parsed((tmp_path / "a" / "generate_multi_model.jsonl").read_text(encoding="utf-8"))) == 3
    assert "in.jsonl:1: section 2 failed" in (tmp_path / "a" / "error.log").read_text()
    assert sing(tmp_path / "a") == sing(tmp_path / "b")
    with pytest.raises(UserError, match="in.jsonl:2: null content"):
        sing(tmp_path / "c", songs=[SONGS[0], chat(None, "")])


@pytest.mark.parametrize("loss_scale", ["default", "last_round", "ignore_empty_think"])
def test_the_context_is_the_one_that_training_saw(loss_scale, tmp_path, capsys):
    recorded = {"template": "qwen3", "add_non_thinking_prefix": True, "loss_scale": loss_scale, "system": "Sing."}
    folder = ModelFolder.open(str(edited_model(tmp_path / "model", "args.json", lambda args: args.update(recorded))))
    song = chat("[Intro]", "[SOA][EOA]", "[Verse 1]", "[SOA]<AUDIO_1>[EOA]")
    flags = ("--loss_scale", loss_scale, "--system", "Sing.")
    (row,), _ = inspected(capsys, write_rows(tmp_path / "a.jsonl", [song]), *flags)
    last_without_loss = max(at for at, label in enumerate(row["labels"]) if label < 0)
    history = chat("[Intro]", EMPTY_THINK + "[SOA][EOA]", "[Verse 1]")["messages"]
    assert Prompter.of(folder).prompt({}, history) == row["input_ids"][: last_without_loss + 1]
    plain = Prompter.of(folder, "template")
    assert "think" not in plain.encoder.decode(plain.prompt({}, history))


def test_rows_of_the_embedding_without_a_token_are_never_generated():
    model, encoder = muse_sft.load(MODEL), Prompter.of(ModelFolder.open(str(MODEL))).encoder
    [[favourite]] = greedy(model, encoder, [[1, 2, 3]], 1)
    encoder.known = encoder.known[encoder.known != favourite]
    assert favourite not in greedy(model, encoder, [[1, 2, 3]], 4)[0]


def test_codes(tmp_path, capsys):
    good = chat(
        "<AUDIO_9>", EMPTY_THINK + "[SOA]<AUDIO_7><AUDIO_16383>[EOA]", "", "[SOA][EOA]", "", "[SOA]<AUDIO_0>[EOA]"
    )
    songs = [good, chat("", "[SOA]<AUDIO_3>"), chat("", "[SOA]<AUDIO_16384>[EOA]"), chat("", "[SOA][EOA]")]
    with pytest.raises(Halt, match="2 of 4 songs got no file"):
        call(codes, "--input_path", write_rows(tmp_path / "a.jsonl", songs), "--output_dir", tmp_path / "out")
    saved = {path.name: torch.load(path, weights_only=True).tolist() for path in (tmp_path / "out").iterdir()}
    assert saved == {"a_000000.pt": [[[7, 16383, 0]]], "a_000001.pt": [[[3]]]}
    assert [row["faults"] for row in parsed(capsys.readouterr().out)] == [
        [],
        ["section 1 is malformed: it does not end with [EOA]"],
        ["section 1 is malformed: the code 16384 is outside the codebook of 16384"],
        ["the song has no codes"],
    ]
    assert section_faults("<AUDIO_1>la[EOA]") == ["it does not start with [SOA]", "it holds other text ('la')"]


def test_a_nan_weight_is_an_error_and_no_song(tmp_path):
    model = edited_model(tmp_path / "model", "config.json", lambda config: None)
    tensors = weights(MODEL)
    tensors["model.norm.weight"] = tensors["model.norm.weight"] * torch.nan
    save_safetensors(model / "model.safetensors", tensors)
    with pytest.raises(UserError, match="not finite"):
        sing(tmp_path, "--ckpt_dir", model)
    assert (tmp_path / "generate_multi_model.jsonl").read_text() == ""
