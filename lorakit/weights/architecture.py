"""Which class a pretrained model is built as, and building it from its config."""

from typing import Any

import torch
from torch import nn

from lorakit.compat.transformers_models import auto_class_builds, from_config_in_fp32
from lorakit.errors import ConfigError, nearest


def is_multimodal(config: Any) -> bool:
    """Whether the checkpoint names a class that writes text, and has towers for images or sound beside it."""
    from transformers import GenerationMixin

    named = _named_class(config)
    return (
        named is not None
        and issubclass(named, GenerationMixin)
        and named.config_class is type(config)
        and not config.is_encoder_decoder
        and config.get_text_config() is not config
    )


def sees_ahead(config: Any) -> bool:
    """Whether transformers' language model for this config lets a token see those that follow it."""
    if config.model_type == "xlnet":
        return config.attn_type != "uni"
    return config.model_type in ("cpmant", "prophetnet")


def class_for(config: Any, auto_class: str, chosen: str | None = None) -> str:
    """The `chosen` class, or the task's auto class, or the checkpoint's own where that one won't do.

    For a multimodal checkpoint the auto class may build the language model alone. An adapter for that has
    other names, and a merged model would have lost its towers.
    """
    if chosen is not None:
        return chosen
    named = _named_class(config)
    drops_towers = auto_class == "AutoModelForCausalLM" and is_multimodal(config)
    if named is not None and (drops_towers or not auto_class_builds(auto_class, config)):
        return named.__name__
    return auto_class


def from_config(config: Any, class_name: str, *, trust_remote_code: bool = False) -> nn.Module:
    """A model in fp32: transformers', built by an auto class or by its own, or diffusers'."""
    import transformers

    if hasattr(config, "diffusers"):
        return _diffusers_model(config.diffusers)
    kind = getattr(transformers, class_name, None)
    if class_name.startswith("AutoModel") and kind is not None:
        return kind.from_config(config, trust_remote_code=trust_remote_code, dtype=torch.float32)
    if not _is_model_class(kind):
        known = (name for name in dir(transformers) if "For" in name or name.endswith("Model"))
        raise ConfigError(
            f"transformers has no model class {class_name!r}. Nearest: {nearest(class_name, known)}."
        )
    wanted = kind.config_class  # type: ignore[union-attr]
    fitting = [part for part in (config, config.get_text_config()) if isinstance(part, wanted)]
    if not fitting:
        raise ConfigError(
            f"{class_name} can't be built from this model's {type(config).__name__}. "
            f"The checkpoint names {', '.join(config.architectures or ['no class'])}."
        )
    return from_config_in_fp32(kind, fitting[0])


def stored_quantisation(config: Any) -> dict[str, Any]:
    """How the config says that its checkpoint is quantised. Empty if it isn't."""
    stored: Any = next(
        filter(None, (settings.get("quantization_config") for settings in _settings(config))), {}
    )
    return stored if isinstance(stored, dict) else stored.to_dict()


def is_four_bit(stored: dict[str, Any]) -> bool:
    """Whether these settings are those of bitsandbytes' 4 bits."""
    return bool(stored.get("load_in_4bit") or stored.get("_load_in_4bit"))


def forget_quantisation(config: Any) -> None:
    """What lorakit builds, and may export, isn't stored that way."""
    for settings in _settings(config):
        settings.pop("quantization_config", None)


def require_readable(config: Any, name: str) -> None:
    """Refuse a quantisation other than bitsandbytes' 4 bits, since its tensors aren't the weights."""
    if (stored := stored_quantisation(config)) and not is_four_bit(stored):
        method = stored.get("quant_method", "bitsandbytes")
        raise ConfigError(
            f"{name} is quantised with {method}{' in 8 bits' if method == 'bitsandbytes' else ''}, which "
            'lorakit doesn\'t read. Use the checkpoint that it was made from, and quantize="nf4".'
        )


def require_gradients_reach(model: Any) -> None:
    """Reformer's layers compute their gradients inside one backward, which runs only if its input trains."""
    is_reformer = getattr(model.config, "model_type", None) == "reformer"
    if is_reformer and not model.get_input_embeddings().weight.requires_grad:
        raise ConfigError(
            "Reformer's reversible layers give adapters no gradient while the embedding is frozen. "
            "Pick another model, or train all of it with lora=None."
        )


def _settings(config: Any) -> list[dict[str, Any]]:
    return (
        [config.diffusers] if hasattr(config, "diffusers") else [vars(config), vars(config.get_text_config())]
    )


def _named_class(config: Any) -> Any:
    import transformers

    kind = getattr(transformers, (config.architectures or ["none"])[0], None)
    return kind if _is_model_class(kind) else None


def _is_model_class(kind: Any) -> bool:
    from transformers import PreTrainedModel

    return isinstance(kind, type) and issubclass(kind, PreTrainedModel)


def _diffusers_model(settings: dict[str, Any]) -> nn.Module:
    name = settings["_class_name"]
    try:
        import diffusers
    except ImportError as error:
        raise ConfigError(
            f"{name} is a diffusers model. Install the package: pip install diffusers"
        ) from error
    kind = getattr(diffusers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
        raise ConfigError(f"diffusers {diffusers.__version__} has no model class {name!r}. Upgrade it.")
    return kind.from_config(settings)
