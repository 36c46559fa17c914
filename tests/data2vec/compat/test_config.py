"""fairseq's command line and YAML files."""

import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
import yaml

from common.cli.errors import UserError
from common.cli.options import RunOptions
from common.dist import Node
from data2vec import floor, train
from data2vec.compat.config import HERE, read_config
from data2vec.compat.hydra import jobs_of, parse_value
from data2vec.compat.report import batch_advice
from data2vec.settings import Classifying, Cluster, Data, Dropouts, Masking, Network, Objective, Optimization, Output
from tests.data2vec.runs import GROUP, IMAGE

FAIRSEQ_STYLE = """\
# @package _group_
common:
  fp16: true
  user_dir: ${env:NOT_SET_ANYWHERE}/examples/data2vec
task:
  _name: mae_image_pretraining
  data: ${env:IMAGES,/data}/imagenet
  local_cache_path: ???
  precompute_mask_config: {}
criterion: {_name: model, log_keys: [ema_decay]}
optimization: {max_update: 100, lr: [0.001]}
optimizer:
  _name: composite
  groups:
    default:
      lr_float: 1e-3
      optimizer: {_name: adam, adam_betas: "(0.9, 0.98)"}
lr_scheduler: pass_through
model:
  _name: data2vec_multi
  embed_dim: 64
  num_heads: 4
  ema_anneal_end_step: ${optimization.max_update}
  modalities:
    image: {embed_dim: 64, decoder: {final_layer_norm: false}}
"""


def jobs(line):
    return train.read_command_line(line.split() if isinstance(line, str) else line)[1]


def config(line):
    [(only, _)] = jobs(line)
    return only


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.yaml").write_text(FAIRSEQ_STYLE)
    return f"-cd {tmp_path} -cn own"


def test_the_original_launch_line():
    [(job, outputs)] = jobs(
        "-m task.data=D task.local_cache_path=C distributed_training.distributed_init_method=tcp://node1:34566 "
        "distributed_training.distributed_world_size=8 --config-dir examples/data2vec/config/v2 "
        "--config-name base_images_only_task \\"
    )
    assert (job[Data].root, job[Data].cache, outputs.folder) == (Path("D"), Path("C"), Path("checkpoints"))
    assert (job[Cluster].address, job[Cluster].size) == ("tcp://node1:34566", 8)
    assert (job[Network].blocks, job[Masking].visible(196)) == (12, 39)
    assert "built-in base_images_only_task" in job.notices[0]


def test_a_file_in_fairseqs_style(own, monkeypatch):
    monkeypatch.delenv("IMAGES", raising=False)
    job = config(f"{own} optimization.max_update=7")
    assert (job[Data].root, job[Data].cache, job[Objective].ema_updates) == (Path("/data/imagenet"), None, 7)
    assert (job[Optimization].lr, job[Optimization].betas) == (0.001, (0.9, 0.98))
    assert job[Dropouts].attention == 0.1 and "common.user_dir" in job.notices[-1]
    monkeypatch.setenv("IMAGES", "~/그림")
    assert config(own)[Data].root == Path.home() / "그림" / "imagenet"


@pytest.mark.parametrize("name", sorted(path.stem for path in (HERE / "presets").glob("*.yaml")))
def test_a_printed_preset_reads_back(name, tmp_path, capsys):
    train.main(["--cfg", "job", "-cn", f"{name}.yaml", "task.data=D"])
    (tmp_path / "printed.yaml").write_text(text := capsys.readouterr().out)
    assert yaml.safe_load(text)["task"]["data"] == "D"
    assert config(f"--config {tmp_path / 'printed.yaml'}").groups == config(f"-cn {name} task.data=D").groups


def test_flags_and_overrides_come_in_any_order():
    flags, [(job, _)] = train.read_command_line(
        ["--dry_run", "+task.input_size=56", "-cn", "tiny", "--recompute", "~optimization.clip_norm", "task.data=007"]
    )
    assert (flags.dry_run, flags.recompute) == (True, True)
    assert (job[Network].size, job[Optimization].clip_norm, job[Data].root) == (56, 0, Path("007"))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("null", None),
        ("[0.9, 0.95]", ["0.9", "0.95"]),
        ("'a, [b'", "a, [b"),
        ("['a,b',c]", ["a,b", "c"]),
        ("{a:1,b:[2]}", {"a": "1", "b": ["2"]}),
        ("it's", "it's"),
        (r"a\,b", "a,b"),
        ("[]", []),
    ],
)
def test_values(text, value):
    assert parse_value(text) == value


def test_one_value_under_two_names(own):
    assert config(f"{own} model.embed_dim=32")[Network].hidden_size == 32
    assert config(f"{own} {IMAGE}embed_dim=16")[Network].hidden_size == 16
    assert config(f"{own} optimization.lr=[0.5]")[Optimization].lr == 0.5
    assert config(f"{own} optimization.lr=0.5 {GROUP}lr_float=0.25")[Optimization].lr == 0.25


def test_fine_tuning_has_its_own_defaults_and_folder():
    [(job, outputs)] = jobs("-cn mae_imagenet_clean")
    assert job[Dropouts] == Dropouts(0, 0, 0, 0) and job[Classifying].pretrained is None
    assert outputs.folder == Path("checkpoints/finetune")


@pytest.mark.parametrize(
    ("flags", "folders", "checkpoints"),
    [
        ("-m common.seed=1,2 model.clone_batch=3,4", [f"checkpoints/{n}" for n in range(4)], "checkpoints/0"),
        ("-m hydra.sweep.dir=S", ["S/0"], "S/0/checkpoints"),
        ("hydra.run.dir=R checkpoint.save_dir=c", ["R"], "R/c"),
        ("-m checkpoint.save_dir=/out common.seed=1,2", ["/out/0", "/out/1"], "/out/0"),
    ],
)
def test_each_job_has_a_folder(flags, folders, checkpoints):
    places = [outputs for _, outputs in jobs(f"-cn tiny {flags}")]
    assert [str(one.folder) for one in places] == folders and str(places[0].checkpoints) == checkpoints


def test_the_runs_own_last_checkpoint_is_no_other_origin():
    [(job, outputs)] = jobs("-cn tiny checkpoint.restore_file=./checkpoints/checkpoint_last.pt")
    assert outputs.restore_file(job[Output]) is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("model.dpeth=3", "unknown key model.dpeth. Did you mean model.depth?"),
        ("--dryrun", "Did you mean --dry"),
        ("-cn base_images", "Did you mean base_images_only_task?"),
        ("-cd nowhere", "--config-dir nowhere is not a folder"),
        ("model.layer_norm_first=true", "model.layer_norm_first is true, which is not implemented"),
        ("optimizer._name=sgd", "optimizer._name is sgd, which is not implemented"),
        ("model._name=wav2vec2", "model._name is wav2vec2"),
        ("model.modalities=3", "must hold keys"),
        ("dataset.batch_size=0", "the command line: dataset.batch_size is 0, but must be at least 1"),
        ("model.depth=many", "must be a whole number"),
        ("model.depth=2", "model.depth is only 2"),
        ("task.input_size=30", "not a multiple of patch_size"),
        ("model.num_heads=5", "must divide by 4 and by num_heads"),
        (f"{IMAGE}decoder.decoder_groups=3", "must divide both"),
        (f"{IMAGE}mask_prob=0.99", "leaves 0 of 16 patches"),
        (f"task.input_size=14 {IMAGE}input_size=21", "Set just one"),
        ("optimization.max_update=0", "set optimization.max_update or"),
        ("common.seed=1,2", "Add -m for a sweep"),
        ("-m common.seed=range(1,4)", "Hydra's range(...)"),
        ("-m task.data=choice(a,b)", "Hydra's choice(...)"),
        ("~no.such", "no such key"),
        ("task.data=${task.data}", "refers to itself"),
        ("task.data=${env:NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE is not set"),
        ("hydra.run.dir=out/${now:%H}", "could never be resumed"),
        ("task.data=" + "[" * 100, "levels of nesting"),
        ("-m common.cpu=true,false", "cannot vary"),
        ("-cn tiny_finetune model.prediction_mode=LIN_SOFTMAX", "not a choice"),
    ],
)
def test_mistakes_are_named(flags, message):
    with pytest.raises(UserError) as error:
        jobs(f"-cn tiny {flags}")
    assert message in str(error.value)


def test_a_mistake_in_a_file_names_its_line(own, tmp_path):
    (tmp_path / "own.yaml").write_text(FAIRSEQ_STYLE.replace("num_heads", "num_head"))
    with pytest.raises(UserError, match=r"own.yaml:22: unknown key model.num_head\. Did you mean model.num_heads"):
        jobs(own)


@pytest.mark.parametrize(
    ("batch", "ranks", "advice"),
    [
        (16, 16, ""),
        (16, 8, "is 128 images, but the recipe's is 256, and the lr is not rescaled. optimization.update_freq=[2]"),
        (24, 4, "dataset.batch_size=16 optimization.update_freq=[4] restores it"),
        (16, 32, "dataset.batch_size=8 optimization.update_freq=[1] restores it"),
        (16, 3, "does not divide among 3 ranks"),
    ],
)
def test_advice_on_the_effective_batch(batch, ranks, advice):
    given = batch_advice(read_config(None, "base_images_only_task")[0], batch, ranks, batch * ranks)
    assert advice in given and bool(advice) == bool(given)


def test_workers_without_a_launcher():
    assert train.own_workers(Cluster(size=16), 0) is None
    assert train.own_workers(Cluster(size=16), 4) == Node(4)
    assert train.own_workers(Cluster(size=8, address="tcp://a:1", first_rank=4), 4) == Node(4, 2, 1, "a", 1)


def test_precision_follows_the_config_unless_the_flag_is_given():
    wide = config("-cn tiny common.fp16=false")
    assert train.options_for(config("-cn tiny"), RunOptions()).precision == "auto"
    assert train.options_for(wide, RunOptions()).precision == "fp32"
    assert train.options_for(wide, RunOptions(precision="fp8")).precision == "fp8"


def test_an_old_torch_gets_one_line(capsys):
    floor.require("torch", "1.13.0a0+git55d300e.dtk2304", floor.TORCH)
    with pytest.raises(SystemExit, match="2"):
        floor.require("torch", "1.10.0", floor.TORCH)
    [line] = capsys.readouterr().err.splitlines()
    assert "1.10.0" in line and "DTK 23.04" in line


def test_help_does_not_import_torch():
    program = """if True:
        import contextlib, importlib, sys
        for name in ("train", "evaluate", "export", "features", "masks", "convert"):
            with contextlib.suppress(SystemExit):
                importlib.import_module("data2vec." + name).main(["--help"])
        sys.exit("torch" in sys.modules)"""
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert shown.count("usage: python -m data2vec.") == 6 and "model.cls_rows" in shown


PIECES = [
    *"[]{}(),:='\"\\ ~+.$-",
    "${",
    "${env:",
    "${task.data}",
    "null",
    "???",
    "range(",
    "1",
    "1e9",
    "a",
    "한",
    "\n",
    "nan",
]
KEYS = [
    "task.data",
    "task",
    "model",
    "model.depth",
    "optimization.lr",
    "hydra.a",
    "hydra.a.b",
    "lr_scheduler",
    "common.tpu",
]
KEYS += ["task.multi_data", "model._name", "common.user_dir", f"{GROUP}optimizer.adam_betas", "common.report_to", "bpe"]


def compose_or_refuse(rng):
    """Returns whether random overrides were taken. Anything but a config that prints or a clear error fails."""
    words = [
        rng.choice(["", "", "+", "++"]) + rng.choice(KEYS) + "=" + "".join(rng.choices(PIECES, k=rng.randrange(7)))
        for _ in range(rng.randint(1, 2))
    ]
    try:
        found = jobs(["-cn", "tiny", *words, *rng.choice([[], ["-m"]])])
    except UserError:
        return False
    assert all(yaml.safe_load(job.as_yaml())["model"] for job, _ in found)
    return True


def test_any_override_gives_a_config_or_a_clear_error():
    assert 5 < sum(compose_or_refuse(Random(seed)) for seed in range(150)) < 140


def test_a_written_value_reads_back():
    def value_and_text(rng, depth):
        kind = rng.randrange(4 if depth else 2)
        if kind == 0:
            return None, "null"
        if kind == 1:
            text = "".join(rng.choices("a1 ,:=[]{}()한", k=rng.randrange(5)))
            return text, f"'{text}'"
        items = [value_and_text(rng, depth - 1) for _ in range(rng.randrange(4))]
        if kind == 2:
            return [value for value, _ in items], f"[{', '.join(text for _, text in items)}]"
        entries = ",".join(f"k{number}:{text}" for number, (_, text) in enumerate(items))
        return {f"k{number}": value for number, (value, _) in enumerate(items)}, f"{{{entries}}}"

    for seed in range(300):
        value, text = value_and_text(Random(seed), 3)
        [[override]] = jobs_of([f"a={text}"], multirun=False)
        assert parse_value(override.text) == value
