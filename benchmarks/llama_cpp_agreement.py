"""How closely the real llama.cpp agrees with microscale on a GGUF file, and with its original.

python benchmarks/llama_cpp_agreement.py FILE.gguf TEXT_FILE ORIGINAL_MODEL
"""

import sys
from pathlib import Path

import llama_cpp
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import microscale as mx

WINDOWS, LENGTH = 8, 512


@torch.no_grad()
def main(file: str, text_file: str, original: str) -> None:
    text = Path(text_file).read_text(encoding="utf-8")
    peer = llama_cpp.Llama(file, n_ctx=LENGTH, logits_all=True, verbose=False)
    ids = AutoTokenizer.from_pretrained(original)(text).input_ids
    print(f"the same {len(ids):,} token ids: {peer.tokenize(text.encode(), special=True) == ids}")

    models = {
        "our logits": mx.load(file, dtype=torch.float32),
        "the original": AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32),
    }
    totals = dict.fromkeys(models, 0.0)
    for window in torch.tensor(ids[: WINDOWS * LENGTH]).view(WINDOWS, LENGTH):
        peer.reset()
        peer.eval(window.tolist())
        theirs = torch.tensor(peer.scores[:LENGTH]).log_softmax(-1)
        for name, model in models.items():
            own = model(window[None]).logits[0].log_softmax(-1)
            totals[name] += float((own.exp() * (own - theirs)).sum(-1).mean())
    for name, total in totals.items():
        print(f"mean KL from {name}: {total / WINDOWS:.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
