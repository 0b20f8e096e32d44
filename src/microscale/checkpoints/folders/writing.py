"""A Checkpoint as a folder."""

import copy
import json
import warnings
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ...display import size_text
from ..checkpoint import AnyTensor, Checkpoint
from ..engines import Verdict, folder_verdicts, unshared_scale
from ..output import flushing_early, matching, new_folder, reporting_write_errors
from ..progress import Progress
from ..raw_files import check_one_version
from ..target import Target
from .encoding import Encoded, Encoder, choose_layout
from .guards import add_guards
from .shards import ShardWriter
from .texts import ADAPTER_FILE, PROCESSOR_FILES, TOKENIZER_FILES


class _UnsharedScaleError(Exception):
    """Two matrices that engines fuse came with different NVFP4 global scales."""


def write_folder(source: Checkpoint, target: Target, progress: Progress) -> str:
    try:
        return _write(source, target, choose_layout(source), progress)
    except _UnsharedScaleError as found:
        warnings.warn(
            f"{found} has another NVFP4 global scale than a matrix that vLLM and SGLang fuse with "
            "it, so they would misread it, and this folder gets microscale's own layout; quantize "
            "the original again for one that they read",
            stacklevel=5,
        )
        return _write(source, target, "microscale", progress)


def _write(source: Checkpoint, target: Target, method: str | None, progress: Progress) -> str:
    path, replaced = target.path, target.replaced_patterns()
    encoder = Encoder(source, method, target.engine)
    verdicts = folder_verdicts(method, source, encoder.has_plain_keys)
    loses_tokenizer = TOKENIZER_FILES[0] in replaced and matching(path, TOKENIZER_FILES)

    with new_folder(path, target.force, replaced) as draft, flushing_early() as flush:
        shards = ShardWriter(draft, flush)

        def add(encoded: Encoded) -> None:
            new_keys = [key.removesuffix("_global_scale") for key in encoded[0]]
            if key := unshared_scale(new_keys, encoder.global_scales):
                raise _UnsharedScaleError(key)
            with reporting_write_errors(path, SafetensorError):
                shards.add(*encoded)

        def write_tensor(name: str, values: AnyTensor) -> None:
            add(encoder.encode(name, values.to("cpu")))

        with reporting_write_errors(path):
            _write_texts(source, target, draft)
        source.each(progress, write_tensor)
        for key, stored in source.carried.tensors.items():
            add(encoder.encode_carried(key, stored.read()))
        with reporting_write_errors(path, SafetensorError):
            shards.finish()
            _write_configs(source, encoder.settings(), verdicts, draft)
        check_one_version(source.files)

    has_tokenizer = matching(path, TOKENIZER_FILES)
    if loses_tokenizer and not has_tokenizer:
        warnings.warn(
            f"{source.name} has no tokenizer, and that of the previous model in {path} went with "
            "it; copy the right one in",
            stacklevel=6,
        )
    if (path / ADAPTER_FILE).is_file():
        warnings.warn(
            f"{path} still holds a peft adapter, which transformers will apply to the new model; "
            "move it away unless it belongs to this one",
            stacklevel=6,
        )
    _warn_of_engines(verdicts, target)
    report = f"{size_text(shards.nbytes)}, layout: {method or 'unquantized'}"
    return report if has_tokenizer else f"{report}; no tokenizer"


def _write_texts(source: Checkpoint, target: Target, draft: Path) -> None:
    def is_kept(patterns: tuple[str, ...]) -> bool:
        return target.keeps_tokenizer and bool(matching(target.path, patterns))

    if source.vocabulary is not None and not is_kept(TOKENIZER_FILES):
        source.vocabulary.save(draft)
    elif source.carried.texts is not None and not is_kept(TOKENIZER_FILES):
        source.carried.texts.save(TOKENIZER_FILES, draft)  # ByT5's, for one, has no vocabulary.
    if source.carried.texts is not None and not is_kept(PROCESSOR_FILES):
        source.carried.texts.save(PROCESSOR_FILES, draft)
    if target.recipe is not None:
        (draft / target.recipe_path.name).write_text(target.recipe, encoding="utf-8")


def _write_configs(
    source: Checkpoint,
    quantization: dict[str, Any] | None,
    verdicts: dict[str, Verdict],
    folder: Path,
) -> None:
    config = copy.deepcopy(source.skeleton.config)
    if source.carried.outer_config is None:
        config.architectures = [type(source.skeleton).__name__]
    else:
        text_config, config = config, copy.deepcopy(source.carried.outer_config)
        config.text_config, config.dtype = text_config, text_config.dtype
        config.tie_word_embeddings = text_config.tie_word_embeddings
    settings = json.loads(config.to_json_string())
    # An auto_map names the model's own code, which is not copied.
    for key in ("auto_map", "quantization_config", "transformers_weights"):
        settings.pop(key, None)
    if quantization is not None:
        settings["quantization_config"] = quantization
        add_guards(settings, verdicts)
    text = json.dumps(settings, indent=2, sort_keys=True)
    (folder / "config.json").write_text(f"{text}\n", encoding="utf-8")
    # Not by save_pretrained, which refuses settings that many published models have.
    source.skeleton.generation_config.to_json_file(folder / "generation_config.json")


def _warn_of_engines(verdicts: dict[str, Verdict], target: Target) -> None:
    if (stock := verdicts["transformers"]).reads is False:
        warnings.warn(
            f"stock transformers {stock.note}, so {target.path} makes it raise an error; load it "
            "with microscale.load, or after `import microscale.hf`",
            stacklevel=7,
        )
    if target.engine == "sglang" and (sglang := verdicts["SGLang"]).reads is False:
        warnings.warn(f"SGLang {sglang.note}, so {target.path} makes it raise", stacklevel=7)
