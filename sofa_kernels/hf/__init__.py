"""SoFA, VDD and calibration for transformers models. Needs the `hf` extra."""

try:
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ImportError(f"running a model needs `pip install '.[hf]'` in the source folder ({error})") from error

from .attachment import is_enabled
from .calibration import LabelProbs, calibrate_labels, label_log_probs, weigh_labels
from .families import FAMILIES, Family, find_spans
from .layers import sofa_layers
from .loading import DEFAULT_MODEL, IMAGE_MARK, SAMPLE_PHOTOS, chat_inputs, load_model, open_image, sample_photo
from .references import REFERENCES, reference_inputs
from .reuse import ImageCache, reuse_images
from .sofa import SofaHandle, enable_sofa
from .streams import Stream, prefill
from .vdd import VddHandle, enable_vdd

__all__ = [
    "DEFAULT_MODEL",
    "FAMILIES",
    "IMAGE_MARK",
    "REFERENCES",
    "SAMPLE_PHOTOS",
    "Family",
    "ImageCache",
    "LabelProbs",
    "SofaHandle",
    "Stream",
    "VddHandle",
    "calibrate_labels",
    "chat_inputs",
    "enable_sofa",
    "enable_vdd",
    "find_spans",
    "is_enabled",
    "label_log_probs",
    "load_model",
    "open_image",
    "prefill",
    "reference_inputs",
    "reuse_images",
    "sample_photo",
    "sofa_layers",
    "weigh_labels",
]
