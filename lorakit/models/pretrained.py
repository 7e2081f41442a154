"""A pretrained model before it has weights: its settings, its files, and the class that builds it."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lorakit.checks import Settings, require_choice
from lorakit.compat.transformers_internals import (
    auto_class_builds,
    built_by,
    from_config_in_fp32,
    mended,
    set_attention_name,
    takes_code_revision,
)
from lorakit.errors import CheckpointError, ConfigError, first_line, nearest, some
from lorakit.files import StrPath, read_json
from lorakit.models import hub
from lorakit.models.four_bit import LEVELS

#: Where a pipeline keeps its denoiser. The oldest pipelines have no folders.
DENOISER_FOLDERS = ("transformer/", "unet/", "")
#: The small files that a config, a tokenizer or a processor may read, and the folders that they may be in.
_SETTINGS_FILES = re.compile(
    r"([^/]*(token|template|processor)[^/]*/)?"
    r"([^/]*\.(json|jinja|py|model|spm|tiktoken|codes)|[^/]*(vocab|merges|token|dict)[^/]*)"
    r"(?<!\.safetensors)(?<!\.bin)(?<!\.pt)(?<!\.pth)(?<!\.ckpt)(?<!\.onnx)"
)
_SEEING = "AutoModelForImageTextToText"
_CONFIG_FILES = re.compile(r"config(\.[\d.]+)?\.json|[^/]*\.py")
#: In an `auto_map`, a class of another repository is written as "owner/name--module.Class".
_CODE_REPOSITORY = re.compile(r'"([\w.-]+/[\w.-]+)--\w+\.\w+"')


@dataclass(frozen=True, init=False)
class Pretrained(Settings):
    """A hub model or a local folder, with more control than its bare name gives.

    - `revision`: a branch, tag or commit. `tokenizer`: another source for the tokenizer.
    - `subfolder`: one model of a repository, such as a pipeline's `"unet"`.
    - `trust_remote_code`: whether the model's own code may run.
    - `quantize`: `"nf4"` or `"fp4"` holds the frozen linear layers in 4 bits, as `lk.quantize` does.
    - `add_tokens`: new special tokens. The embedding and the head grow to hold them, and keep their old rows.
    - `chat_template`: another template, as text or as a file, which is read immediately.
    - `model_class`: the name of the transformers class to build, in place of the task's default.
    - `processor_options`: settings of the model's image processor or feature extractor. Exports keep them.

    Other keywords change the model's config.
    """

    name: str
    revision: str | None
    tokenizer: str | None
    trust_remote_code: bool
    config: dict[str, Any]
    # These are None when unset, so that they compare equal to the settings of runs that predate them.
    add_tokens: tuple[str, ...] | None
    chat_template: str | None
    model_class: str | None
    quantize: str | None
    subfolder: str | None
    processor_options: dict[str, Any] | None

    def __init__(
        self,
        name: StrPath,
        *,
        revision: str | None = None,
        tokenizer: StrPath | None = None,
        trust_remote_code: bool = False,
        add_tokens: Sequence[str] | None = None,
        chat_template: StrPath | None = None,
        model_class: str | None = None,
        quantize: str | None = None,
        subfolder: str | None = None,
        processor_options: Mapping[str, Any] | None = None,
        **config: Any,
    ) -> None:
        require_choice("quantize", quantize, (None, *LEVELS))
        if not isinstance(model_class, str | None):
            raise ConfigError(f"model_class must be a class's name, as a string, not {model_class!r}.")
        name = os.path.expanduser(name)
        if subfolder and os.path.isdir(name):
            name, subfolder = os.path.join(name, subfolder), None
        vars(self).update(
            name=name,
            subfolder=subfolder or None,
            revision=revision,
            tokenizer=None if tokenizer is None else os.path.expanduser(tokenizer),
            trust_remote_code=trust_remote_code,
            config=config,
            add_tokens=None if add_tokens is None else _check_tokens(add_tokens),
            chat_template=None if chat_template is None else _template_text(chat_template),
            model_class=model_class,
            quantize=quantize,
            processor_options=None if processor_options is None else _plain_options(processor_options),
        )

    @property
    def grows_vocabulary(self) -> bool:
        """Whether the model may have more rows for tokens than its checkpoint has."""
        return bool(self.add_tokens) or "vocab_size" in self.config

    @property
    def tokenizer_source(self) -> "Pretrained":
        return (
            Pretrained(self.tokenizer, trust_remote_code=self.trust_remote_code) if self.tokenizer else self
        )

    def inside(self, name: str = "") -> str:
        """The path in the repository of one of the model's files or folders."""
        return "/".join(filter(None, (self.subfolder, name)))

    def changed(self, **options: Any) -> "Pretrained":
        fields = vars(self) | options
        config = fields.pop("config")
        return Pretrained(**fields, **config)

    def load_config(self) -> Any:
        if config := self._diffusers_config():
            return config
        config = ModelFiles(self).config()
        for key, value in self.config.items():
            self._change(config, key, value)
        if self.add_tokens:
            # Many embeddings have unused rows after the tokenizer's last token, which new tokens fill first.
            text_config = config.get_text_config()
            text_config.vocab_size = max(text_config.vocab_size, max(self.added_token_ids()) + 1)
        return config

    def load_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        source = self.tokenizer_source
        files, config = ModelFiles(source), None
        # transformers corrects the tokenizers of some hub models, which it knows by their config's name.
        if files.is_on_hub and files.find("config.json"):
            with suppress(ConfigError):
                config = files.config()
        with files.explaining(f"a tokenizer from {source.name!r}"):
            tokenizer = AutoTokenizer.from_pretrained(
                files.folder(), config=config, **files.code_options("tokenizer_config.json")
            )
        # Given a folder with no tokenizer files, transformers makes an empty tokenizer.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            files.raise_if_unreachable()
            raise ConfigError(
                f"{source.name} has no tokenizer. Name one with lk.Pretrained(..., tokenizer=)."
            )
        tokenizer.name_or_path = source.name
        if self.add_tokens:
            words = tokenizer.get_vocab().keys() - tokenizer.get_added_vocab().keys()
            if ordinary := [repr(token) for token in self.add_tokens if token in words]:
                raise ConfigError(
                    f"add_tokens has {some(ordinary)}, which the tokenizer knows as ordinary text. "
                    "Leave it out, or spell the new token differently."
                )
            tokenizer.add_tokens(list(self.add_tokens), special_tokens=True)
        if self.chat_template is not None:
            tokenizer.chat_template = self.chat_template
        return tokenizer

    def added_token_ids(self, tokenizer: Any = None) -> list[int]:
        """The ids of `add_tokens`. Pass the tokenizer if it is already loaded."""
        if not self.add_tokens:
            return []
        return (tokenizer or self.load_tokenizer()).convert_tokens_to_ids(list(self.add_tokens))

    def _change(self, config: Any, key: str, value: Any) -> None:
        if key == "attn_implementation":
            set_attention_name(config, value)
            return
        # A multimodal model has a separate config for its language model.
        owner = config if hasattr(config, key) else config.get_text_config()
        if not hasattr(owner, key):
            raise ConfigError(f"the config of {self.name!r} has no setting {key!r}. Check its spelling.")
        if key == "id2label":  # JSON and TOML turn its keys into strings.
            value = {int(number): label for number, label in value.items()}
        setattr(owner, key, value)

    def _diffusers_config(self) -> Any:
        """The settings of a diffusers model, or of a pipeline's denoiser, in an empty transformers config."""
        from transformers import PreTrainedConfig

        files = ModelFiles(self)
        index = files.find("model_index.json")
        candidates = (files.find(f"{folder}config.json") for folder in (DENOISER_FOLDERS if index else [""]))
        with explain_load_errors(f"the model {self.name!r}"):
            settings = next(map(read_json, filter(None, candidates)), {})
            pipeline = read_json(index) if index else None
        if pipeline and not settings:
            files.raise_if_unreachable()
            raise ConfigError(
                f"the {pipeline['_class_name']} in {self.name} has no transformer or unet to train."
            )
        if "_class_name" not in settings or "model_type" in settings:
            return None
        others = ("add_tokens", "chat_template", "model_class", "processor_options")
        given = [name for name in others if getattr(self, name)]
        if unknown := given + [key for key in self.config if key not in settings]:
            raise ConfigError(
                f"the diffusers model {self.name!r} has no setting {unknown[0]!r}. Leave it out."
            )
        config: Any = PreTrainedConfig()
        config.diffusers = settings | self.config
        if pipeline:
            config.pipeline = pipeline
        return config


class ModelFiles:
    """Finds one model's files in its folder, or downloads them from the hub.

    If the hub is unreachable, the local cache may have all that is needed. So that failure is raised only
    once something is missing.
    """

    def __init__(self, model: Pretrained) -> None:
        self._model = model
        self._snapshot = None if os.path.exists(model.name) else hub.snapshot(model.name, model.revision)
        self.is_on_hub = self._snapshot is not None
        #: The model's folder. That of a hub model has only the files that were asked for.
        self.root = self._snapshot.folder / model.inside() if self._snapshot else Path(model.name)

    def find(self, name: str) -> Path | None:
        if self._snapshot:
            return self._snapshot.find(self._model.inside(name))
        return self.root / name if (self.root / name).is_file() else None

    def require(self, name: str) -> Path:
        if file := self.find(name):
            return file
        self.raise_if_unreachable()
        raise CheckpointError(f"{self._model.name} lacks {name}, which its index lists. Download it again.")

    def folder(self, part: str = "", wanted: re.Pattern[str] = _SETTINGS_FILES) -> Path:
        """The folder of the model or of a pipeline's `part`, with all its files but the weights."""
        if self._snapshot:
            start = f"{inside}/" if (inside := self._model.inside(part)) else ""
            for file in sorted(self._snapshot.files):
                if file.startswith(start) and wanted.fullmatch(file.removeprefix(start)):
                    self._snapshot.find(file)
        return self.root / part

    def config(self) -> Any:
        """The model's transformers config, as it is stored."""
        from transformers import AutoConfig

        model = self._model
        with self.explaining(f"the model {model.name!r}"):
            config = AutoConfig.from_pretrained(
                self.folder(wanted=_CONFIG_FILES) if self.is_on_hub else model.name,
                **self.code_options("config.json"),
            )
        if not (model.trust_remote_code and hasattr(config, "auto_map")):  # Its code is found by this name.
            config.name_or_path = model.name
        return config

    def code_options(self, name: str) -> dict[str, Any]:
        """The options with which transformers loads the classes that the settings file `name` asks for.

        Code from another repository gets a commit, since otherwise each rank would ask the hub for it.
        """
        options: dict[str, Any] = {"trust_remote_code": self._model.trust_remote_code}
        if self._model.trust_remote_code and (file := self.find(name)):
            repositories = set(_CODE_REPOSITORY.findall(json.dumps(read_json(file).get("auto_map"))))
            if len(repositories) == 1:  # transformers takes one revision for all of them.
                code = ModelFiles(Pretrained(*repositories)).folder(wanted=_CONFIG_FILES)
                options["code_revision"] = code.name
        return options

    def raise_if_unreachable(self) -> None:
        if self._snapshot:
            self._snapshot.raise_if_failed()

    @contextmanager
    def explaining(self, what: str) -> Iterator[None]:
        """Like `explain_load_errors`, but if only the cache was read, that is given as the cause."""
        with explain_load_errors(what):
            try:
                yield
            except Exception as error:
                if "trust_remote_code" not in str(error):
                    self.raise_if_unreachable()
                raise


def generation_config(model: Pretrained) -> Any:
    """The model's published generation settings, or None if it has no such file."""
    from transformers import GenerationConfig

    if (file := ModelFiles(model).find("generation_config.json")) is None:
        return None
    with explain_load_errors(f"the generation settings of {model.name!r}"):
        return GenerationConfig.from_pretrained(file.parent)


def class_for(config: Any, auto_class: str, chosen: str | None = None) -> str:
    """The class to build: `chosen`, or the task's auto class, or the checkpoint's if that doesn't fit.

    For a multimodal checkpoint, the auto class may build only the language model. Its adapter would have
    different names, and a merged model would lack the image and audio encoders.
    """
    if chosen is not None:
        return chosen
    named = checkpoint_class(config)
    drops_encoders = auto_class == "AutoModelForCausalLM" and is_multimodal(config)
    is_borrowed = named is not None and named.config_class is not type(config)  # Another family's class.
    if is_borrowed and auto_class == "AutoModelForCausalLM" and auto_class_builds(_SEEING, config):
        return _SEEING
    if named is not None and (drops_encoders or not auto_class_builds(auto_class, config)):
        return named.__name__
    return auto_class


def saved_class(config: Any) -> str:
    """The name of the class that the checkpoint was saved as, or of the auto class that builds it."""
    import transformers

    saved_as = (config.architectures or [""])[0]
    task = saved_as.replace("LMHeadModel", "ForCausalLM")
    if config.is_encoder_decoder:
        task = task.replace("ConditionalGeneration", "Seq2SeqLM")
    auto_class = re.sub(r"^.*(?=For[A-Z])", "AutoModel", task)
    if not (auto_class.startswith("AutoModel") and hasattr(transformers, auto_class)):
        auto_class = "AutoModel"
    if (named := checkpoint_class(config)) is not None:
        is_missed = named.config_class is type(config) and built_by(auto_class, config) is not named
        return saved_as if is_missed else auto_class
    own_code = getattr(config, "auto_map", None) or {}
    building = [auto for auto, name in own_code.items() if str(name).endswith(f".{saved_as}")]
    return auto_class if auto_class in building or not building else building[0]


def from_config(
    config: Any, class_name: str, *, trust_remote_code: bool = False, code_revision: str | None = None
) -> nn.Module:
    """Build a transformers or diffusers model in fp32. `class_name` is an auto class or a model class."""
    import transformers

    if hasattr(config, "diffusers"):
        return _diffusers_model(config.diffusers)
    kind = getattr(transformers, class_name, None)
    if class_name.startswith("AutoModel") and kind is not None:
        options: dict[str, Any] = {"trust_remote_code": trust_remote_code, "dtype": torch.float32}
        if takes_code_revision(class_name, config):
            options["code_revision"] = code_revision
        return mended(kind.from_config(config, **options))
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
    return mended(from_config_in_fp32(kind, fitting[0]))


def is_multimodal(config: Any) -> bool:
    """Whether the checkpoint's class generates text and also has image or audio encoders."""
    from transformers import GenerationMixin

    named = checkpoint_class(config)
    return (
        named is not None
        and issubclass(named, GenerationMixin)
        and (named.config_class is type(config) or auto_class_builds(_SEEING, config))
        and not config.is_encoder_decoder
        and config.get_text_config() is not config
    )


def attends_to_future(config: Any) -> bool:
    """Whether this config's "causal" language model lets a token attend to later tokens."""
    if config.model_type == "xlnet":
        return config.attn_type != "uni"
    return config.model_type in ("cpmant", "prophetnet")


def require_gradients_reach(model: Any) -> None:
    """Reformer computes all its layers' gradients in one backward, which needs a trainable input."""
    is_reformer = getattr(model.config, "model_type", None) == "reformer"
    if is_reformer and not model.get_input_embeddings().weight.requires_grad:
        raise ConfigError(
            "Reformer's reversible layers give adapters no gradient while the embedding is frozen. "
            "Pick another model, or train all of it with lora=None."
        )


def stored_quantisation(config: Any) -> dict[str, Any]:
    """The checkpoint's quantisation settings, which are empty if it isn't quantised."""
    found = (settings.get("quantization_config") for settings in _config_dicts(config))
    stored: Any = next(filter(None, found), {})
    return stored if isinstance(stored, dict) else stored.to_dict()


def is_four_bit(stored: dict[str, Any]) -> bool:
    """Whether these quantisation settings are bitsandbytes' 4-bit ones."""
    return bool(stored.get("load_in_4bit") or stored.get("_load_in_4bit"))


def drop_quantisation_config(config: Any) -> None:
    """Remove the quantisation settings, which don't describe the model that lorakit builds and exports."""
    for settings in _config_dicts(config):
        settings.pop("quantization_config", None)


def require_supported_quantisation(config: Any, name: str) -> None:
    """Refuse a checkpoint with any quantisation other than bitsandbytes' 4 bits."""
    if (stored := stored_quantisation(config)) and not is_four_bit(stored):
        method = stored.get("quant_method", "bitsandbytes")
        raise ConfigError(
            f"{name} is quantised with {method}{' in 8 bits' if method == 'bitsandbytes' else ''}, which "
            'lorakit doesn\'t read. Use the checkpoint that it was made from, and quantize="nf4".'
        )


@contextmanager
def explain_load_errors(what: str) -> Iterator[None]:
    """Turn any failure to load from the hub or a folder into a `ConfigError` with advice."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            fix = "If you trust its code, use lk.Pretrained(name, trust_remote_code=True)."
        elif isinstance(error, ImportError):
            fix = "Install the package that it needs, and restart the kernel."
        else:
            fix = hub.NAME_A_MODEL
        raise ConfigError(f"can't load {what}: {first_line(error)}. {fix}") from error


def _check_tokens(tokens: Any) -> tuple[str, ...] | None:
    if not isinstance(tokens, list | tuple) or not all(isinstance(t, str) and t.strip() for t in tokens):
        raise ConfigError(f'add_tokens must be a list of tokens, such as ["<date>"], not {tokens!r}.')
    return tuple(dict.fromkeys(tokens)) or None


def _plain_options(options: Any) -> dict[str, Any] | None:
    """A copy in the form that run.json gives back, so that a tuple equals the list that is stored."""
    try:
        return json.loads(json.dumps({**options})) or None
    except TypeError as error:
        raise ConfigError(
            "processor_options must be a dict of numbers, strings, lists and dicts, such as "
            f'{{"do_resize": False}}, not {options!r:.80}.'
        ) from error


def _template_text(template: Any) -> str:
    if isinstance(template, str) and ("{{" in template or "{%" in template):
        return template
    try:
        text = Path(template).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, TypeError, ValueError) as error:
        raise ConfigError(
            f"chat_template must be a Jinja template or a file that holds one, not {template!r:.80}: "
            f"{getattr(error, 'strerror', None) or error}."
        ) from error
    if "{{" not in text:
        raise ConfigError(f"{template} holds no Jinja template. Give chat_template a file that does.")
    return text


def _config_dicts(config: Any) -> list[dict[str, Any]]:
    if hasattr(config, "diffusers"):
        return [config.diffusers]
    return [vars(config), vars(config.get_text_config())]


def checkpoint_class(config: Any) -> Any:
    """The class that the checkpoint names, or None if transformers has no such model."""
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
            f"{name} is a diffusers model. Install the extra: pip install 'lorakit[diffusion]'"
        ) from error
    kind = getattr(diffusers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
        raise ConfigError(f"diffusers {diffusers.__version__} has no model class {name!r}. Upgrade it.")
    return kind.from_config(settings)
