"""What the answers should be, from stock eager attention, a dense mask and uncached passes. No product code."""

import contextlib

import torch

from .tiny import PAD, pad_left, tiny_model


def dense_bias(image_ids, real, sigma, within, window):
    """log M, [batch, 1, N, N]. A padding row sees itself, to stay finite."""
    place = torch.arange(image_ids.shape[1], device=image_ids.device)
    query, key = image_ids[:, :, None], image_ids[:, None, :]
    same_image = {"causal": 0.0, "soft": sigma, "full": 1.0}[within]
    later = torch.where(query == key, same_image, sigma) * ((query >= 0) & (key >= 0))
    weights = torch.where(place[:, None] >= place, 1.0, later) * real[:, None, :]
    if window:
        weights = weights * (place[:, None] - place < window)
    return weights.maximum(torch.eye(len(place), device=place.device)).log()[:, None]


@contextlib.contextmanager
def dense_sofa(model, image_ids, real, sigma, layers=None, within=None):
    """Hand every attention layer of a stock model its own dense mask."""
    config = model.config.get_text_config()
    blocks = [layer for layer in model.get_decoder().layers if hasattr(layer, "self_attn")]
    chosen = [layer.self_attn.layer_idx for layer in blocks[::2]] if layers is None else layers
    own = "full" if model.config.model_type == "gemma3" else "causal"

    def replace_mask(module, args, kwargs):
        kinds = getattr(config, "layer_types", None)
        slides = kinds is None or kinds[module.layer_idx] == "sliding_attention"
        rule = (sigma, within or own) if module.layer_idx in chosen else (0.0, own)
        bias = dense_bias(image_ids, real, *rule, getattr(config, "sliding_window", None) if slides else None)
        return args, kwargs | {"attention_mask": bias.to(model.dtype)}

    with contextlib.ExitStack() as hooks:
        for layer in blocks:
            hooks.enter_context(layer.self_attn.register_forward_pre_hook(replace_mask, with_kwargs=True))
        yield


def extended(inputs, new_tokens, token_type=0):
    """The inputs with text tokens [batch, count] after them."""
    longer = dict(inputs)
    tails = {"input_ids": new_tokens, "attention_mask": 1, "mm_token_type_ids": 0, "token_type_ids": token_type}
    for name in tails.keys() & inputs.keys():
        longer[name] = torch.cat([inputs[name], torch.zeros_like(new_tokens) + tails[name]], 1)
    return longer


def text_inputs(rows):
    input_ids = pad_left(rows, PAD)
    return {"input_ids": input_ids, "attention_mask": (input_ids != PAD).long()}


@torch.no_grad()
def step_logits(family, inputs, new_tokens, image_ids=None, sigma=0.0, **rule):
    """[batch, count, vocab]: the logits that precede each new token, from one uncached pass over everything."""
    model, count = tiny_model(family, "eager"), new_tokens.shape[1]
    if family == "paligemma":
        inputs = inputs | {"token_type_ids": torch.zeros_like(inputs["input_ids"])}
    if family.startswith("instructblip") and "pixel_values" not in inputs:
        model = model.language_model
    if family == "instructblip_t5":
        return model(**inputs, decoder_input_ids=torch.nn.functional.pad(new_tokens, (1, -1), value=PAD)).logits
    inputs = extended(inputs, new_tokens[:, :-1], token_type=int(family == "paligemma"))
    real = inputs["attention_mask"]
    if "image_grid_thw" not in inputs and "video_grid_thw" not in inputs:
        inputs["position_ids"] = (real.cumsum(1) - 1).clamp(min=0) + (family == "paligemma")
    with contextlib.ExitStack() as stack:
        if image_ids is not None:
            image_ids = torch.nn.functional.pad(image_ids, (0, count - 1), value=-1)
            stack.enter_context(dense_sofa(model, image_ids, real, sigma, **rule))
        return model(**inputs, use_cache=False).logits[:, -count:]


def contrast(logits, references, alpha=1.0, beta=0.1):
    kept = logits >= logits.amax(-1, keepdim=True) + torch.tensor(beta).log()
    return torch.where(kept, (1 + alpha) * logits - alpha * torch.stack(references).mean(0), -torch.inf)


def generate(model, inputs, steps=4, **options):
    """The new tokens [batch, steps] and the logits that chose them [batch, steps, vocab]."""
    output = model.generate(**inputs, max_new_tokens=steps, output_logits=True, return_dict_in_generate=True, **options)
    return output.sequences[:, -steps:], torch.stack(output.logits, 1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)
