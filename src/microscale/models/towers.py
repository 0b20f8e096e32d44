"""The towers of a multimodal model: its vision and audio encoders, and their projectors.

For a few model types, such as Qwen3.5, AutoModelForCausalLM builds only the text class. We load
that class too, since programs and adapters rely on its names, and attach the towers to it. A call
with images then runs through the multimodal class, over the same modules.
"""

import copy
import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

_WHOLE = "_microscale_whole"
_SHELL = "_microscale_shell"
_HOLDS_MEDIA = "_microscale_holds_media"
_CACHE_NAMES = ("cache", "past_key_values")


def tower_names(model: Any) -> list[str]:
    """Returns the names of the outermost modules and parameters outside the language model."""
    from transformers import PreTrainedModel

    if (whole := whole_skeleton(model)) is not None:
        return tower_names(whole)
    if not isinstance(model, PreTrainedModel):
        return []
    config, names = model.config, {module: name for name, module in model.named_modules()}
    if config.get_text_config() is config:  # Idefics and Phi-4 keep theirs inside the decoder.
        kinds = [type(getattr(config, key, None)) for key in ("vision_config", "audio_config")]
        models = (module for module in names if isinstance(module, PreTrainedModel))
        return [names[module] for module in models if type(module.config) in kinds]
    language = [names.get(part) for part in (model.get_decoder(), output_head(model))]
    return _outside(model, "", [name for name in language if name is not None])


def output_head(model: Any) -> nn.Module | None:
    """Returns the language model's head, which a multimodal class may leave to its decoder."""
    if not hasattr(model, "get_output_embeddings"):
        return None
    head = model.get_output_embeddings()
    if head is None and hasattr(model, "get_decoder"):
        return getattr(model.get_decoder(), "lm_head", None)
    return head


def _outside(module: nn.Module, path: str, language: list[str]) -> list[str]:
    if path.removesuffix(".") in language:
        return []
    found = [path + name for name, _ in module.named_parameters(recurse=False)]
    for name, child in module.named_children():
        if any(in_tower(own, [path + name]) for own in language):
            found += _outside(child, f"{path}{name}.", language)
        elif next(child.parameters(), None) is not None:
            found.append(path + name)
    return found


def in_tower(name: str, towers: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{tower}.") for tower in towers)


def whole_skeleton(model: Any) -> Any:
    """Returns the multimodal class on the meta device if `model` has its towers, or else None."""
    return vars(model).get(_WHOLE)


def whole_config(model: Any) -> Any:
    """Returns the configuration of the whole model, attached towers included."""
    if (whole := whole_skeleton(model)) is None:
        return model.config
    config = copy.copy(whole.config)
    config.text_config, config.dtype = model.config, model.config.dtype
    config.tie_word_embeddings = model.config.tie_word_embeddings
    return config


def attach_towers(model: Any, whole: Any) -> None:
    """Gives a text model copies of the towers of `whole`, a skeleton, under the same names.

    They are frozen, since DistributedDataParallel raises on trainable parameters that go unused.
    """
    for name in tower_names(whole):
        model.set_submodule(name, copy.deepcopy(whole.get_submodule(name)).requires_grad_(False))
    vars(model)[_WHOLE] = whole
    model.forward, model.generate = _Dispatch(model, "forward"), _Dispatch(model, "generate")
    model.save_pretrained = functools.partial(_save_text_model, model)
    model.register_load_state_dict_pre_hook(_accept_text_state)
    model.model.register_forward_pre_hook(_refuse_images, with_kwargs=True)


def _save_text_model(model: Any, *arguments: Any, **options: Any) -> Any:
    warnings.warn(
        "save_pretrained writes a folder that loads as a text model; microscale.save(model, "
        "folder) writes one that still takes images",
        stacklevel=2,
    )
    return type(model).save_pretrained(model, *arguments, **options)


def _refuse_images(decoder: nn.Module, _: Any, options: dict[str, Any]) -> None:
    """Fused losses, such as TRL's, call the decoder directly, and it would ignore the images."""
    if any(key.startswith("pixel_values") and options[key] is not None for key in options):
        raise ValueError(
            f"a {type(decoder).__name__} was given images, which it would ignore; call the model "
            "itself, or load it with AutoModelForImageTextToText and microscale.hf"
        )


def _accept_text_state(model: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets the state dict of the bare text class load, and leaves the towers as they are."""
    towers = tower_names(model)
    if not any(in_tower(key.removeprefix(prefix), towers) for key in state):
        for name in towers:
            state |= model.get_submodule(name).state_dict(prefix=f"{prefix}{name}.", keep_vars=True)


def detach_towers(model: Any) -> None:
    for name in tower_names(model):
        parent, _, attribute = name.rpartition(".")
        delattr(model.get_submodule(parent), attribute)
    for key in (_WHOLE, "forward", "generate", "save_pretrained"):
        del vars(model)[key]


def name_prefixes(whole: Any) -> dict[str, str]:
    """Maps the text class's name prefixes to the multimodal class's. The towers' come first."""
    decoder = whole.get_decoder()
    path = next(name for name, module in whole.named_modules() if module is decoder)
    prefixes = {f"{name}.": f"{name}." for name in tower_names(whole)}
    if decoder.get_output_embeddings() is None:  # Llama 4 nests the text class, head and all.
        return prefixes | {"model.": f"{path}.", "lm_head.": "lm_head."}
    return prefixes | {"model.": f"{path}.model.", "lm_head.": f"{path}.lm_head."}


def _bound_shell(model: Any) -> Any:
    """Returns the multimodal class over the model's modules, which peft may have replaced."""
    whole = whole_skeleton(model)
    if (shell := vars(model).get(_SHELL)) is None:  # It is kept, since it holds RoPE offsets.
        shell = vars(model)[_SHELL] = copy.deepcopy(whole)
        shell.config.text_config = model.config
    for own, theirs in name_prefixes(whole).items():
        path = theirs.split(".")[:-1]
        for depth in range(len(path)):
            shell.get_submodule(".".join(path[:depth])).training = model.training
        shell.set_submodule(theirs[:-1], model.get_submodule(own[:-1]))
    shell.generation_config = model.generation_config
    return shell


class _Dispatch:
    """A text model's `forward` or `generate`, which hands calls with images to the whole model."""

    def __init__(self, model: Any, method: str) -> None:
        self._model, self._method = model, method
        kinds = type(model), type(whole_skeleton(model))
        own, theirs = (inspect.signature(kind.forward).parameters for kind in kinds)
        self._media = [name for name in theirs if name not in own and "kwargs" not in name]

    @property
    def __signature__(self) -> inspect.Signature:
        """Lists the images' arguments too, since trainers drop the columns that are not listed."""
        signature = inspect.signature(self._own())
        *named, rest = signature.parameters.values()
        media = (inspect.Parameter(name, rest.KEYWORD_ONLY, default=None) for name in self._media)
        return signature.replace(parameters=[*named, *media, rest])

    @property
    def __func__(self) -> Callable[..., Any]:
        """The unbound form, which accelerate wraps for mixed precision and later binds again."""
        method, signature = self._method, self.__signature__

        def unbound(model: Any, *arguments: Any, **options: Any) -> Any:
            return _Dispatch(model, method)(*arguments, **options)

        first = inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        parameters = [first, *signature.parameters.values()]
        vars(unbound)["__signature__"] = signature.replace(parameters=parameters)
        return unbound

    def _own(self) -> Any:
        return getattr(type(self._model), self._method).__get__(self._model)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        # Images shift the positions of later tokens, so their KV cache stays with the whole model.
        given = (*arguments, *map(options.get, _CACHE_NAMES))
        continues = any(getattr(value, _HOLDS_MEDIA, False) for value in given)
        if not continues and all(options.get(name) is None for name in self._media):
            text = {key: value for key, value in options.items() if key not in self._media}
            return self._own()(*arguments, **text)
        # The two classes order their arguments differently.
        names = inspect.signature(self._own()).parameters
        options |= dict(zip(names, arguments, strict=False))
        output = getattr(_bound_shell(self._model), self._method)(**options)
        returned = output.values() if isinstance(output, dict) else output
        for value in (*options.values(), *(returned if isinstance(output, dict | tuple) else ())):
            if hasattr(value, "get_seq_length"):
                setattr(value, _HOLDS_MEDIA, True)
        return output
