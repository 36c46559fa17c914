"""Five steps of each preference method beside the real TRL, in full and with LoRA."""

import pytest
import torch

from muse_sft import rlhf
from tests.muse_sft.helpers import chat_model, here, logged, write_rows
from tests.muse_sft.test_rlhf import PAIRS
from tests.support import losses

trl = pytest.importorskip("trl")
LR = 2e-3
# Our flags, and TRL's settings for the same loss.
METHODS = {
    "dpo": ("", {}),
    "dpo with rpo_alpha": (
        "--rpo_alpha 0.5 --beta 0.3",
        {"beta": 0.3, "loss_type": ["sigmoid", "sft"], "loss_weights": [1.0, 0.5]},
    ),
    "orpo": ("", {}),
    "orpo as TRL has it": ("--nll_on_prompt true --beta 0.25", {"beta": 0.25}),
    "simpo": ("", {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 1.0, "cpo_alpha": 1.0}),
    "simpo with smoothing": (
        "--cpo_alpha 0 --simpo_gamma 0.5 --label_smoothing 0.1",
        {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 0.5, "cpo_alpha": 0.0, "label_smoothing": 0.1},
    ),
}


def their_classes(name):
    from trl.experimental import cpo, orpo

    class AsSwiftRunsIt(orpo.ORPOTrainer):
        """TRL's cross-entropy has the input ids as its targets. swift puts the labels in their place."""

        def concatenated_forward(self, model, batch):
            ids = orpo.ORPOTrainer.concatenated_inputs(batch, padding_value=0)["concatenated_input_ids"]
            batch = batch | {f"{side}_input_ids": batch[f"{side}_labels"] for side in ("chosen", "rejected")}
            return super().concatenated_forward(lambda _, **inputs: model(ids, **inputs), batch)

    if name.startswith("orpo"):
        return AsSwiftRunsIt if name == "orpo" else orpo.ORPOTrainer, orpo.ORPOConfig
    return (trl.DPOTrainer, trl.DPOConfig) if name.startswith("dpo") else (cpo.CPOTrainer, cpo.CPOConfig)


def their_logs(name, folder, adapter):
    """With an `adapter`, TRL trains LoRA, whose first values it saves there."""
    import datasets
    import peft
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, pad_token="<unk>")
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{key: [{"role": role, "content": pair[key]}] for key, role in roles.items()} for pair in PAIRS]
    trainer_class, config_class = their_classes(name)
    config = config_class(
        output_dir=folder.parent / "theirs",
        max_steps=5,
        per_device_train_batch_size=4,
        learning_rate=LR,
        lr_scheduler_type="cosine",
        adam_beta2=0.95,
        weight_decay=0.1,
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **METHODS[name][1],
    )
    lora = peft.LoraConfig(r=4, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear") if adapter else None
    dataset = datasets.Dataset.from_list(rows)
    trainer = trainer_class(model, args=config, train_dataset=dataset, processing_class=tokenizer, peft_config=lora)
    if adapter:
        trainer.model.save_pretrained(adapter)
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(dataset)
    trainer.train()
    return trainer.state.log_history[:5]


QUICK = [("dpo", "lora"), ("orpo", "full"), ("simpo", "full")]
CASES = [(name, tuning) for name in METHODS for tuning in ("full", "lora")]


@pytest.mark.parametrize(
    ("name", "tuning"), [case if case in QUICK else pytest.param(*case, marks=pytest.mark.exhaustive) for case in CASES]
)
def test_five_steps_are_trls(tmp_path, name, tuning):
    model = chat_model(tmp_path / "model")
    adapter = tmp_path / "adapter" if tuning == "lora" else None
    expected = their_logs(name, model, adapter)

    flags = ["--model", model, "--dataset", write_rows(tmp_path / "pairs.jsonl", PAIRS), "--train_type", tuning]
    flags += ["--rlhf_type", name.split()[0], *METHODS[name][0].split(), *(["--adapters", adapter] if adapter else [])]
    batch = ["--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 2]  # TRL has these four in one
    ours = here(rlhf, tmp_path / "ours", *flags, *batch, "--max_steps", 5, "--learning_rate", LR)

    theirs = [row["loss"] for row in expected]
    print("largest difference of losses:", max(abs(a - b) for a, b in zip(losses(ours), theirs)))
    assert losses(ours) == pytest.approx(theirs, abs=1e-4)
    assert abs(theirs[4] - theirs[0]) > 0.01, "the same batch again, and nothing was learnt"
    shared = {"grad_norm", "rewards/chosen", "rewards/rejected", "rewards/margins", "logps/chosen", "logps/rejected"}
    if name.startswith("orpo"):
        shared |= {"nll_loss", "log_odds_ratio", "log_odds_chosen"}
    for step, (row, their_row) in enumerate(zip(logged(ours, "loss"), expected)):
        keys = shared | {"rewards/accuracies"} if step else shared  # DPO's first rewards are 0 but for rounding
        assert {key: row[key] for key in keys} == pytest.approx({key: their_row[key] for key in keys}, abs=1e-3)
