"""The options that every command with a model shares."""

import argparse
import sys
from typing import Any

import torch


def add_model_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--model", help="a Hugging Face name or a folder (default: SmolVLM-256M-Instruct)")
    group.add_argument("--device", help="default: the best one")
    group.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], help="default: the checkpoint's own")
    group.add_argument(
        "--tiles",
        action=argparse.BooleanOptionalAction,
        help="SmolVLM and Idefics: cut each image into tiles, for more detail at up to 17 times the work "
        "(default: as the checkpoint says, but none on a CPU)",
    )


def add_vdd_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("VDD")
    group.add_argument("--alpha", type=float, default=1.0, help="strength of the contrast (default: 1)")
    group.add_argument("--beta", type=float, default=0.1, help="cutoff, as a share of the best token (default: 0.1)")
    group.add_argument("--vcd-step", type=int, default=500, help="noise step of the vcd reference (default: 500)")
    group.add_argument("--unk-token-id", type=int, help="for the unk reference, if the tokenizer has no unk token")


def load(arguments: argparse.Namespace) -> tuple[Any, Any]:
    """The model and processor that the options ask for."""
    from .. import hf

    model, processor = hf.load_model(arguments.model or hf.DEFAULT_MODEL, arguments.device, arguments.dtype)
    if model.device.type == "cpu" and model.dtype != torch.float32 and not _multiplies_natively(model.dtype):
        print(f"sofa-kernels: this CPU emulates {model.dtype}; --dtype float32 reads images faster", file=sys.stderr)
    images = processor.image_processor
    if not hasattr(images, "do_image_splitting"):
        if arguments.tiles is not None:
            raise ValueError(f"--tiles and --no-tiles are for SmolVLM and Idefics, not for {model.name_or_path}")
    elif arguments.tiles is not None:
        images.do_image_splitting = arguments.tiles
    elif model.device.type == "cpu" and images.do_image_splitting:
        print("sofa-kernels: on a CPU each image is read whole; --tiles sees more detail, slowly", file=sys.stderr)
        images.do_image_splitting = False
    return model, processor


def _multiplies_natively(dtype: torch.dtype) -> bool:
    name = f"_is_mkldnn_{'bf16' if dtype == torch.bfloat16 else 'fp16'}_supported"
    return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, name)()
