"""The server with its model on a real GPU, against `generate` on the CPU."""

import copy
from concurrent.futures import ThreadPoolExecutor

import peft
import pydantic
import pytest
import torch
from chats import chat_tokenizer, text_model
from serving import serving

import microscale as mx
from microscale.models.adapters import with_adapters

pytestmark = pytest.mark.filterwarnings("error:.*without a CUDA graph", "error:.*decoder")


class Answer(pydantic.BaseModel):
    is_sure: bool


def test_clients_that_overlap_and_change_adapters(tmp_path, monkeypatch):
    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    tokenizer = chat_tokenizer("smollm2")
    base = mx.quantize_model(text_model("qwen3_moe", tokenizer), "mxfp4_moe")
    config = peft.LoraConfig(target_modules=["v_proj", "o_proj"], init_lora_weights=False)
    models = {"tiny": base, "tuned": peft.get_peft_model(copy.deepcopy(base), config)}
    models["tuned"].save_pretrained(tmp_path)
    served = with_adapters(copy.deepcopy(base).to("cuda"), [str(tmp_path)])
    # The prompts share prefixes, and the requests end at different steps.
    requests = [(name, "def f(x): " * n, 4 + n % 9) for n in (1, 2, 7, 40, 99) for name in models]

    def complete(request):
        name, prompt, count = request
        options = {"temperature": 0, "logprobs": 0, "extra_body": {"ignore_eos": True}}
        return server.client.completions.create(
            model=name, prompt=prompt, max_tokens=count, **options
        ).choices[0]

    with serving(served, tokenizer, models) as server, ThreadPoolExecutor(6) as clients:
        choices = list(clients.map(complete, requests * 2))
        chat = [{"role": "user", "content": "Sure?"}]
        parsed = server.client.chat.completions.parse(
            model="tiny", messages=chat, n=3, seed=0, response_format=Answer
        )
    assert replays and all(isinstance(choice.message.parsed, Answer) for choice in parsed.choices)
    for (name, prompt, count), choice in zip(requests * 2, choices, strict=True):
        expected = mx.generate(models[name], [prompt], count, 0, [], tokenizer=tokenizer)
        assert [choice.text] == expected.texts
        found = [choice.logprobs.token_logprobs]
        torch.testing.assert_close(found, expected.logprobs, rtol=0, atol=1e-3)
