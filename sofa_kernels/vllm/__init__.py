"""SoFA on vLLM. Opt in with `scheduler_cls="sofa_kernels.vllm.SoFA"`.

vLLM loads this module in each of its processes, opted in or not, so it imports the rest only on opt-in.
"""

import functools
from typing import Any

OPT_IN = "sofa_kernels.vllm.SoFA"
SUPPORTED_VERSION = "0.33"


class SoFA:
    """The name that opts in. `register` swaps it for the real scheduler.

    A class name, unlike an environment variable or a config key, cannot go unnoticed: where the package is missing or
    the plugin is not loaded, vLLM stops instead of serving plain attention.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(
            f"scheduler_cls is {OPT_IN}, but vLLM did not run the sofa_kernels plugin. Install sofa_kernels with pip, "
            "add sofa_kernels to VLLM_PLUGINS if you set it, and start through vllm.LLM, vllm serve or EngineArgs."
        )


def check_version(version: str) -> None:
    if version.split(".")[:2] != SUPPORTED_VERSION.split("."):
        raise ImportError(
            f"SoFA needs vLLM {SUPPORTED_VERSION}, found {version}: it extends scheduler internals that change between "
            f"releases. Run: pip install 'vllm=={SUPPORTED_VERSION}.*'"
        )


def register() -> None:
    """The `vllm.general_plugins` entry point: look at each engine's arguments as its config is made."""
    from vllm import __version__
    from vllm.engine.arg_utils import EngineArgs

    stock = EngineArgs.create_engine_config

    @functools.wraps(stock)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "scheduler_cls", None) not in (OPT_IN, SoFA):
            extra = getattr(self, "additional_config", None)
            if isinstance(extra, dict) and "sofa" in extra:
                raise ValueError(f'additional_config has SoFA settings, but SoFA is off: set scheduler_cls="{OPT_IN}"')
            return stock(self, *args, **kwargs)
        check_version(__version__)
        from .config import configure, room_for_images

        with room_for_images(self):
            return configure(stock(self, *args, **kwargs))

    EngineArgs.create_engine_config = create_engine_config
