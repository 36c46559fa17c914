"""What the tests of muse_sft share."""

import json
import shutil

from common.io.tensors import load_safetensors
from common.models.model_folder import versions_in
from common.train.metrics import read_metrics
from muse_sft import inspect
from tests.common.models.chat_formats import TEMPLATES, chat_folder
from tests.support import ROOT, reference, run

CASE = reference("muse_sft")
SAMPLES = ROOT / "tests" / "reference" / "muse_sft"  # for tests that rely on what these very files hold
MODEL = SAMPLES / "model"
QUICK = [
    *("--model", MODEL, "--dataset", SAMPLES / "train.jsonl", "--val_dataset", SAMPLES / "val.jsonl"),
    *("--max_length", 163, "--learning_rate", 0.01, "--num_train_epochs", 2, "--gradient_accumulation_steps", 4),
    *("--save_strategy", "epoch", "--logging_steps", 1, "--report_to", "none", "--dataloader_num_workers", 0),
]


def expected(case=CASE):
    return json.loads((case / "expected.json").read_text(encoding="utf-8"))


def newest(output):
    return list(versions_in(output))[-1]


def train(output, *flags, **how):
    return run("muse_sft.train", *QUICK, "--output_dir", output, *flags, **how)


def logged(folder, key):
    return [row for row in read_metrics(folder / "logging.jsonl") if key in row]


def weights(checkpoint):
    return load_safetensors(checkpoint / "model.safetensors")


def call(command, *flags):
    return command.main([str(flag) for flag in flags])


def inspected(capsys, dataset, *flags, model=MODEL):
    """The rows that `inspect` prints, and its remarks."""
    call(inspect, "--model", model, "--dataset", dataset, *flags)
    out, err = capsys.readouterr()
    return [json.loads(line) for line in out.splitlines()], err


def chat(*texts):
    return {"messages": [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def chat_model(folder, template=TEMPLATES["inst"], kind="bytes", seed=0, **changes):
    """A tiny Llama with random weights, a tokenizer of Korean and English, and a Jinja template."""
    import torch

    from common.models import hf
    from common.models.reference import Decoder

    chat_folder(folder, template, kind)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = json.loads((folder / "config.json").read_text()) | sizes
    config |= {"num_key_value_heads": 2, "initializer_range": 0.1, "torch_dtype": "float32"}
    config |= {"architectures": ["LlamaForCausalLM"], **changes}
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(seed)
    decoder = hf.decoder_config(config, folder)
    hf.write_weights(folder, decoder, Decoder(decoder).state_dict())
    return folder


def here(command, output, *flags):
    """Trains in this process, in order and in `output` itself."""
    plain = ("--add_version", "false", "--dataset_shuffle", "false", "--train_dataloader_shuffle", "false")
    quiet = ("--report_to", "none", "--dataloader_num_workers", 0, "--logging_steps", 1)
    call(command, "--output_dir", output, *plain, *quiet, *flags)
    return output


def edited_model(folder, file, edit):
    """A copy of the sample model in which `edit` has changed one JSON file."""
    shutil.copytree(MODEL, folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    value = json.loads((folder / file).read_text(encoding="utf-8")) if (folder / file).exists() else {}
    edit(value)
    (folder / file).write_text(json.dumps(value), encoding="utf-8")
    return folder


def greedy(model, encoder, prompts, most, penalty=1.0, stops=(), rows=2):
    from common.infer.generation import Engine, Request
    from common.infer.inference import open_decoder
    from common.infer.sampling import Automaton, Sampling

    fused = open_decoder(model.config, model.state_dict(), "cpu", "fp32")
    known = Automaton.of_ids(encoder.known, model.config.vocab_size)
    engine = Engine(fused, rows, Sampling(0, repetition_penalty=penalty), stops, automaton=known)
    return list(engine.complete(Request(prompt, most) for prompt in prompts))
