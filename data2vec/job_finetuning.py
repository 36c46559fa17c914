"""The fine-tuning task: labelled images, and a classifier on the pretrained encoder."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor

from common.cli.errors import UserError
from common.cli.flags import as_data
from common.data.feed import Batch
from common.train.run import Run
from data2vec.data.feed import Part
from data2vec.formats.checkpoint_read import Saved
from data2vec.formats.config import Config, check_network, values_of
from data2vec.formats.hydra import flatten, nest
from data2vec.job import Task
from data2vec.models.classifier import Classifier, tuned_network
from data2vec.models.encoder import encoder_activations, encoder_attention, encoder_flops, encoder_shapes
from data2vec.settings import IMAGE, Classifying, Data, Dropouts, Network, Output
from quintet_kernels import Plan, Shapes


class Finetuning(Task):
    head: Classifying

    def __init__(self, config: Config, run: Run) -> None:
        super().__init__(config, run)
        settings = config[Classifying]

        # The images and their classes.
        self.images = self.scan(*self.require_subset(self.subset(""), config[Data].train_subset)).labelled()
        validation = self.scan_validation()
        if validation is not None:
            self.validation = validation.labelled(self.images.classes)
        class_count = len(self.images.classes)
        if settings.classes not in (None, class_count):
            raise UserError(
                f"{config.given.where('model.num_classes')}: model.num_classes is {settings.classes}, but "
                f"{self.images.root} has {class_count} class folders with images. Leave it out."
            )

        # The model: the pretrained architecture, with a head for those classes.
        pretrained, self.pretraining_cfg = self._architecture()
        self.net = tuned_network(pretrained, settings)
        check_network(self.net, config.given.where("task.input_size"))
        self.head = replace(settings, classes=class_count, size=self.net.size)
        self.kept["classes"] = list(self.images.classes)
        # A resume state holds the architecture too, so that the pretrained file may be gone by then.
        self.notes = {"network": as_data(pretrained), "pretraining_cfg": self.pretraining_cfg}
        self.prepare()

    def _architecture(self) -> tuple[Network, dict[str, Any]]:
        if "network" in self.run.notes:
            return Network(**self.run.notes["network"]), self.run.notes["pretraining_cfg"]
        path = self.run.origin.checkpoint or self.config[Output].start_from or self.config[Classifying].pretrained
        if path is None:
            raise UserError("model.model_path is not set. Add model.model_path=FILE, the pretrained checkpoint.")
        saved = Saved.read(path)
        return saved.net, saved.pretraining_cfg

    def first_weights(self) -> dict[str, Tensor]:
        if self.head.scratch or not self.head.pretrained:
            return {}
        saved = Saved.read(self.head.pretrained)
        if saved.tuned:
            self.run.log.info(f"{saved.path} is fine-tuned: its head is replaced. finetune_from_model would keep it.")
        return saved.encoder_weights()

    def identity(self) -> dict[str, Any]:
        head = self.head
        start = "random weights" if head.scratch else "pretrained weights"
        return {**super().identity(), "the start": start, "model.linear_classifier": head.frozen}

    def build(self, plan: Plan, recompute: bool) -> Classifier:
        return Classifier(self.net, self.config[Dropouts], self.head, plan, recompute)

    def load(self, part: Part) -> Batch:
        return self.batches(self.images).mixed(part, self.head)

    def load_validation(self, part: Part) -> Batch:
        assert self.validation
        return self.batches(self.validation).centred(part)

    def activations(self, plan: Plan, recompute: bool) -> int:
        tokens = self.config[Data].batch_size * (1 + self.net.patches)
        return encoder_activations(self.net, tokens, plan, recompute or self.head.frozen)

    def shapes(self) -> Shapes:
        images = self.config[Data].batch_size
        dropout = self.config[Dropouts].attention
        attention = encoder_attention(self.net, images, 1 + self.net.patches, dropout, backward=not self.head.frozen)
        return encoder_shapes(self.net, attention)

    def flops(self) -> float:
        forward = encoder_flops(self.net, 1 + self.net.patches)
        return forward if self.head.frozen else 3 * forward  # backward costs two forward passes

    def shown(self) -> dict[str, Any]:
        return values_of(self.head)

    def resolved(self) -> dict[str, Any]:
        """fairseq builds the encoder from `pretrained_model_args`, so that entry must state the sizes of this run."""
        changed = {
            IMAGE + "input_size": self.net.size,
            "task.input_size": self.net.size,
            "model.norm_eps": self.net.eps,
            "model.num_heads": self.net.heads,
            "model.drop_path_rate": self.head.drop_path,
        }
        pretraining = nest({**flatten(self.pretraining_cfg, ""), **changed})
        pretraining["criterion"] = None
        pretraining["lr_scheduler"] = None
        return {**self.shown(), "model.pretrained_model_args": pretraining}
