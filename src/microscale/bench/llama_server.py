"""llama.cpp with continuous batching, through its C interface in llama-cpp-python."""

import collections
import dataclasses
import itertools
import logging
import math
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from .servers import Script

_BATCH = 2048  # The most tokens in a call of llama_decode, as in its server.


class Setting(NamedTuple):
    """The choices for which no one value is the fastest on every model and processor."""

    flash_attention: bool
    is_unified: bool = False  # Whether sequences share one KV cache, or have one each.
    micro_batch: int = 512

    def __str__(self) -> str:
        parts = ["llama.cpp"] + ["flash attention"] * self.flash_attention
        parts += ["unified cache"] * self.is_unified
        return ", ".join(parts + [f"ubatch {self.micro_batch}"] * (self.micro_batch != 512))


def settings_to_try(choice: str, sequences: int = 1, only_prefills: bool = False) -> list[Setting]:
    flash = {"best": (True, False), "flash": (True,), "plain": (False,)}[choice]
    unified = (True, False) if sequences > 1 else (False,)
    sizes = (512, 128) if only_prefills else (512,)
    return [Setting(*values) for values in itertools.product(flash, unified, sizes)]


class LlamaModel:
    def __init__(self, file: Path) -> None:
        import llama_cpp

        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        llama_cpp.llama_backend_init()
        options = llama_cpp.llama_model_default_params()
        # It repacks weights as it loads them, so a mapped file would hold them a second time.
        # Older versions have only the second of these fields.
        options.load_mode, options.use_mmap, options.n_gpu_layers = 0, False, 0
        if not (handle := llama_cpp.llama_model_load_from_file(bytes(file), options)):
            raise ValueError(f"llama.cpp cannot load {file}; `--llama-cpp none` leaves it out")
        self.handle = handle
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(handle))
        weakref.finalize(self, llama_cpp.llama_model_free, handle)


@dataclasses.dataclass
class _Slot:
    tokens: list[int]
    known: int  # The prompt's tokens, and those sampled so far.
    done: int = 0


class LlamaServer:
    """Batches as llama-server does: a token of each decoding slot, and then the prompts."""

    def __init__(self, model: LlamaModel, setting: Setting, slots: int, length: int) -> None:
        import llama_cpp

        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_seq_max = slots * 256 * math.ceil(length / 256), slots
        options.n_batch, options.n_ubatch = _BATCH, setting.micro_batch
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        options.flash_attn_type = int(setting.flash_attention)
        # Like its server, keep only the window of a sliding layer, which is faster.
        options.kv_unified, options.swa_full = setting.is_unified, False
        if not (context := llama_cpp.llama_init_from_model(model.handle, options)):
            raise ValueError(f"{setting} cannot make a context for {slots} × {length} tokens")
        self._lib, self._model, self._context = llama_cpp, model, context
        self._room, self._batch = (
            llama_cpp.llama_n_batch(context),
            llama_cpp.llama_batch_init(_BATCH, 0, 1),
        )
        weakref.finalize(self, llama_cpp.llama_batch_free, self._batch)
        weakref.finalize(self, llama_cpp.llama_free, context)
        self._slots: list[_Slot | None] = [None] * slots
        self._waiting: collections.deque[Script] = collections.deque()
        self.sampled: list[int] = []  # What greedy sampling chose in the last pass.

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting) or any(self._slots)

    def submit(self, script: Script) -> None:
        self._waiting.append(script)

    def advance(self) -> int:
        lib, batch, rows, ready = self._lib, self._batch, 0, []
        while self._waiting and None in self._slots:
            prompt, answer = self._waiting.popleft()
            self._slots[self._slots.index(None)] = _Slot(prompt + answer, len(prompt))
        busy = [(id, slot) for id, slot in enumerate(self._slots) if slot]
        for id, slot in sorted(busy, key=lambda pair: pair[1].known - pair[1].done > 1):
            end = min(slot.known, slot.done + self._room - rows)
            for position in range(slot.done, end):
                batch.token[rows], batch.pos[rows] = slot.tokens[position], position
                batch.n_seq_id[rows], batch.seq_id[rows][0] = 1, id
                batch.logits[rows] = position + 1 == slot.known
                rows += 1
            slot.done = end
            if end == slot.known:
                ready.append((id, slot, rows - 1))
        batch.n_tokens = rows
        if status := lib.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}")

        self.sampled = []
        for id, slot, row in ready:
            pointer = lib.llama_get_logits_ith(self._context, row)
            logits = np.ctypeslib.as_array(pointer, (self._model.vocabulary,))
            self.sampled.append(int(logits.argmax()))
            if not math.isfinite(logits[self.sampled[-1]]):
                raise ValueError("llama.cpp's logits hold a NaN or an infinity")
            slot.known += 1
            if slot.known == len(slot.tokens):
                lib.llama_memory_seq_rm(lib.llama_get_memory(self._context), id, -1, -1)
                self._slots[id] = None
        return len(ready)
