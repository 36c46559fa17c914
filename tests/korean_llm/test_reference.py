"""Agreement with the original. Every size and value comes from the case's files."""

import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file

import korean_llm
from common.data.token_file import open_tokens
from common.models import hf
from common.models.layout import Layout
from korean_llm import settings
from korean_llm.compat import checkpoint, names
from korean_llm.data.windows import Windows
from tests.support import losses, run

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def tensors(case):
    return load_file(case / "expected.safetensors")


@pytest.fixture(scope="module")
def flags(case, expected):
    return ["--config", case / "train.yaml", "--train_data", case / "tokens.bin", "--seed", expected["train"]["seed"]]


@pytest.fixture(scope="module")
def setup(flags):
    return settings.read_settings(list(map(str, flags)))


@pytest.fixture(scope="module")
def saved(case):
    """The first and the middle checkpoint."""
    return list(checkpoint.folder_of(case).numbered())


def assert_logits(model, tensors, name):
    torch.testing.assert_close(model(tensors["input_ids"]), tensors[name], atol=1e-4, rtol=0)


def norms(layout: Layout, ours):
    return {name: float(x.norm()) for name, x in layout.to_theirs(ours).items()}


def test_logits_in_both_layouts(case, saved, tensors):
    step = checkpoint.folder_of(case).numbered()[saved[1]]
    assert_logits(korean_llm.load(saved[0]), tensors, "logits")
    assert_logits(korean_llm.load(saved[1]), tensors, f"logits_step{step}")
    assert_logits(korean_llm.load(case / "te" / saved[1].name), tensors, f"logits_step{step}_te")


def test_loss_and_gradient_norms(saved, tensors, expected, setup):
    model = korean_llm.load(saved[0])
    loss = model(tensors["input_ids"], tensors["targets"])[0] / (tensors["targets"] >= 0).sum()
    loss.backward()
    grads = {name: param.grad for name, param in model.named_parameters()}
    assert loss.item() == pytest.approx(expected["loss"], abs=1e-4)
    assert norms(names.layout(setup.model, False), grads) == pytest.approx(expected["grad_norms"], rel=1e-3)


def test_window_and_optimizer_order(case, expected, setup):
    t = setup.train
    data = Windows(open_tokens(case / "tokens.bin"), setup.model.max_seq_len, t.batch_size, t.grad_accum, t.seed)
    assert [data.indices(step * data.per_step).micro_batches for step in range(t.max_steps)] == expected["train"][
        "windows"
    ]
    assert names.optimizer_groups(names.layout(setup.model, False)) == expected["train"]["optimizer_order"]
    assert names.optimizer_groups(names.layout(setup.model, True)) == expected["te_optimizer_order"]


@pytest.mark.parametrize(("start", "ranks"), [(0, 1), (1, 1), (1, 2)])
def test_training_from_the_originals_checkpoints(case, saved, flags, setup, expected, tensors, tmp_path, start, ranks):
    done, wanted = checkpoint.folder_of(case).numbered()[saved[start]], expected["train"]
    windows = setup.train.batch_size * setup.train.grad_accum
    if windows % ranks:
        pytest.skip("this case's batch does not divide over two ranks")
    split = ["--batch_size", 1, "--grad_accum", windows // ranks] if ranks > 1 else []
    run("korean_llm.pretrain", *flags, *split, "--resume", saved[start], "--checkpoint_dir", tmp_path, ranks=ranks)
    assert losses(tmp_path) == pytest.approx(wanted["loss"][done:], abs=1e-4)
    assert losses(tmp_path, "lr") == pytest.approx(wanted["lr"][done:])
    assert losses(tmp_path, "grad_norm") == pytest.approx(wanted["grad_norm"][done:], rel=1e-3)
    model = korean_llm.load(tmp_path)
    assert_logits(model, tensors, "logits_final")
    found = norms(names.layout(setup.model, False), model.state_dict())
    assert found == pytest.approx({name: wanted["final_weight_norms"][name] for name in found}, rel=1e-3)


@pytest.mark.parametrize("te", [False, True])
def test_our_checkpoints_have_the_originals_form(case, saved, flags, tmp_path, te):
    """The original's own folder is taken over without --resume, and keeps its layout."""
    theirs = case / "te" / saved[1].name if te else saved[1]
    shutil.copytree(theirs, tmp_path / theirs.name, copy_function=shutil.copyfile)
    run("korean_llm.pretrain", *flags, "--use_fp8", "--checkpoint_dir", tmp_path)
    ours = list(checkpoint.folder_of(tmp_path).numbered())[-1]
    assert ours.name != theirs.name and yaml.safe_load((ours / "config.yaml").read_text())["use_fp8"] is te

    found, wanted = (
        {name: torch.load(path / f"{name}.pt") for name in ("model", "optimizer", "scheduler")}
        for path in (ours, theirs)
    )
    shapes = [{k: x.shape for k, x in one["model"].items() if "_extra" not in k} for one in (found, wanted)]
    assert found["model"].keys() == wanted["model"].keys() and shapes[0] == shapes[1]
    # torch's own loaders take the optimizer and scheduler, built as the original builds them.
    moments = wanted["optimizer"]["state"]
    groups = [
        {"params": [torch.zeros_like(moments[i]["exp_avg"]) for i in g["params"]]}
        for g in wanted["optimizer"]["param_groups"]
    ]
    optimizer = torch.optim.AdamW(groups)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    optimizer.load_state_dict(found["optimizer"])
    scheduler.load_state_dict(found["scheduler"])
    for param in optimizer.state:
        param.grad = torch.ones_like(param)
    optimizer.step()
    assert len(optimizer.state) == len(moments) and scheduler.last_epoch == torch.load(ours / "train_state.pt")["step"]


def test_export_names_and_values(case, saved, expected):
    config, weights, _ = checkpoint.read_model(saved[1])
    exported = hf.layout(config).to_theirs(weights)
    exported["lm_head.weight"] = exported["model.embed_tokens.weight"]
    for name, fact in expected[f"hf_step{checkpoint.folder_of(case).numbered()[saved[1]]}"].items():
        x = exported[name]
        assert list(x.shape) == fact["shape"]
        assert [float(x.flatten()[0]), float(x.norm())] == pytest.approx([fact["first"], fact["norm"]], rel=1e-3)
