"""The lmms-eval plugin: `python -m lmms_eval --model sofa_kernels`. Needs the `lmms-eval` extra."""

from typing import Any


def manifest() -> Any:
    """The `lmms_eval.models` entry point."""
    from lmms_eval.models.registry_v2 import ModelManifest

    return ModelManifest(model_id="sofa_kernels", chat_class_path=f"{__name__}.model.SofaKernels")
