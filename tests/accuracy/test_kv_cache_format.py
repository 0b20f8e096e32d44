"""compare with a quantized KV cache, against transformers with a cache that rounds."""

import pytest
import torch
import transformers
from tiny_models import SAMPLE_TEXT, blocky, trained_tokenizer, twin

import microscale as mx


class RoundingCache(transformers.DynamicCache):
    def __init__(self, format):
        super().__init__()
        self.format = format

    def update(self, keys, values, *arguments, **options):
        keys, values = (mx.dequantize(mx.quantize(x, self.format)) for x in (keys, values))
        return super().update(keys, values, *arguments, **options)


@pytest.mark.parametrize(("name", "format"), [("mxint8", "mxint8"), ("mxfp8", "mxfp8_e4m3")])
@pytest.mark.parametrize("recipe", [None, "mxint8"])
@torch.no_grad()
def test_the_cost_is_that_of_rounding_keys_and_values(name, format, recipe):
    torch.manual_seed(0)
    model, ids = blocky("qwen3"), torch.randint(448, (4, 64))
    (result,) = mx.compare(model, [recipe or model], ids.flatten().tolist(), kv_cache_format=name)

    stock = twin(model, recipe, recipe) if recipe else model
    p, plain, q = (
        output.logits.double().log_softmax(-1)
        for output in (model(ids), stock(ids), stock(ids, past_key_values=RoundingCache(format)))
    )
    without, expected = (float((p.exp() * (p - x)).sum(-1).mean()) for x in (plain, q))
    assert abs(result.kl - expected) < 0.1 * abs(expected - without)
    perplexity = (-q[:, :-1].gather(2, ids[:, 1:, None]).mean()).exp()
    assert result.perplexity == pytest.approx(float(perplexity), rel=1e-3)
    assert result.tokens_per_second > 0


def test_it_is_refused_where_the_model_does_not_bind(command, tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=1, n_positions=64, vocab_size=448)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    trained_tokenizer().save_pretrained(tmp_path)
    (text := tmp_path / "text.txt").write_text(SAMPLE_TEXT)
    arguments = ("compare", tmp_path, tmp_path, "--text", text, "--max-tokens", "64")
    status, _, error = command(*arguments, "--kv-cache-format", "mxint8")
    assert status and "kv_cache_format needs" in error and "GPT2" in error
    status, _, error = command(*arguments, "--kv-cache-format", "mxfp4")
    assert status and "kv_cache_format is 'mxfp4'" in error
