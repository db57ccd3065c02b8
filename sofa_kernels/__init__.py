"""Fused, exact kernels for SoFA attention and VDD decoding."""

from .attention import flash_attn_func, flash_attn_varlen_func, sofa_attention
from .decoding import calibrate, vdd_logits, vdd_sample
from .spans import ImageSpans

__all__ = [
    "ImageSpans",
    "calibrate",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "sofa_attention",
    "vdd_logits",
    "vdd_sample",
]
