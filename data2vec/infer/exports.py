"""Exports: writing the plain model for other runtimes, and opening what was written."""

from __future__ import annotations

import importlib.util
import runpy
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Union

import torch
from torch import Tensor, nn

from common.cli.errors import UserError
from common.io.files import write_json
from common.io.tensors import save_safetensors
from data2vec.compat.names import IN_BLOCK
from data2vec.models.classifier import Classifier
from data2vec.models.reference import Encoder
from quintet_kernels.old_torch import torch_release

Model = Union[Encoder, Classifier]
Size = tuple[int, int]  # of the images: height and width
Runner = Callable[[Tensor], Tensor]
EXPORTING_TORCH = (2, 10)
ONNX_FILE_BYTES = 2**31 - 2**26  # protobuf's limit, less room for the graph
TIMM_CODE = "timm_model.py"


def encoder_of(model: Model) -> Encoder:
    return model.encoder if isinstance(model, Classifier) else model


def _program(model: Model, size: Size) -> torch.export.ExportedProgram:
    example = torch.zeros(2, 3, *size)  # a batch of 1 would be taken for a constant
    return torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim("batch")},))


def _write_program(model: Model, size: Size, path: Path) -> None:
    torch.export.save(_program(model, size), path)


def _open_program(path: Path) -> Runner:
    return torch.export.load(path).module()


def _write_onnx(model: Model, size: Size, path: Path) -> None:
    output = "logits" if isinstance(model, Classifier) else "features"
    weight_bytes = sum(tensor.nbytes for tensor in model.state_dict().values())
    torch.onnx.export(
        _program(model, size),
        f=path,
        input_names=["images"],
        output_names=[output],
        dynamic_shapes=({0: "batch"},),
        external_data=weight_bytes > ONNX_FILE_BYTES,
        verbose=False,
    )


def _open_onnx(path: Path) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _timm_modules(model: Model) -> dict[str, nn.Module]:
    """Our layers by timm's names, except for the patch embedding."""
    encoder = encoder_of(model)
    modules: dict[str, nn.Module] = {"norm_pre": encoder.norm}
    for number, block in enumerate(encoder.blocks):
        for name, layer in block.named_children():
            modules[f"blocks.{number}.{IN_BLOCK.get(name, name)}"] = layer
    if isinstance(model, Classifier):
        modules["fc_norm"] = model.fc_norm
        modules["head"] = model.head
    return modules


def _write_timm(model: Model, size: Size, path: Path) -> None:
    encoder = encoder_of(model)
    net = encoder.net
    positions = encoder.positions_for(size[0] // net.patch, size[1] // net.patch)
    modules = _timm_modules(model)
    assert encoder.patches.bias is not None
    tensors = {
        "cls_token": encoder.cls,
        "patch_embed.proj.weight": encoder.patches.weight,
        "pos_embed": (positions + encoder.patches.bias)[None],  # `pre_norm` removes the patch embedding's bias
    }
    for name, module in modules.items():
        tensors.update(module.state_dict(prefix=f"{name}."))
    save_safetensors(path, {name: tensor.detach() for name, tensor in tensors.items()})

    arguments = {
        "img_size": size,
        "patch_size": net.patch,
        "embed_dim": net.hidden_size,
        "depth": len(encoder.blocks),
        "num_heads": net.heads,
        "mlp_ratio": net.mlp_ratio,
        "pre_norm": True,
        "no_embed_class": True,
        "final_norm": False,
        "global_pool": "",
        "num_classes": 0,
    }
    if isinstance(model, Classifier):
        has_norm = isinstance(model.fc_norm, nn.LayerNorm)
        arguments["final_norm"] = has_norm
        arguments["fc_norm"] = has_norm
        arguments["global_pool"] = "token" if model.pooling == "cls" else "avg"
        arguments["num_classes"] = model.head.out_features
    norm_eps = {name: module.eps for name, module in modules.items() if isinstance(module, nn.LayerNorm)}
    write_json(path.with_suffix(".json"), {"arguments": arguments, "norm_eps": norm_eps})
    shutil.copyfile(Path(__file__).with_name(TIMM_CODE), path.with_name(TIMM_CODE))


def _open_timm(path: Path) -> Runner:
    return runpy.run_path(str(path.with_name(TIMM_CODE)))["create_model"]()


class Format(NamedTuple):
    file: str
    write: Callable[[Model, Size, Path], None]
    open: Callable[[Path], Runner]
    packages: tuple[str, ...] = ()
    traces: bool = True


FORMATS = {
    "torch": Format("model.pt2", _write_program, _open_program),
    "onnx": Format("model.onnx", _write_onnx, _open_onnx, packages=("onnx", "onnxscript", "onnxruntime")),
    "timm": Format("timm.safetensors", _write_timm, _open_timm, packages=("timm",), traces=False),
}


def require_tools(name: str) -> None:
    """Raises unless the format `name` can be both written and checked here."""
    if FORMATS[name].traces and torch_release() < EXPORTING_TORCH:
        wanted = ".".join(map(str, EXPORTING_TORCH))
        raise UserError(
            f"--formats {name} needs torch {wanted}, not {torch.__version__}. Run it there: it needs no GPU."
        )
    missing = [package for package in FORMATS[name].packages if not importlib.util.find_spec(package)]
    if missing:
        raise UserError(f"--formats {name} is written and checked with more packages: pip install {' '.join(missing)}")
