"""VDD decoding: the contrast, the fused sampler and post-hoc calibration."""

from .api import vdd_logits, vdd_sample
from .backends import choose_backend
from .calibration import calibrate

__all__ = ["calibrate", "choose_backend", "vdd_logits", "vdd_sample"]
