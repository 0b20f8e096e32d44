"""Programs written against release 4b1ec55, on which they pass. Never adapt one to a change."""

import copy

import pytest
import torch
import torch.distributed as dist
import transformers
from tiny_models import SAMPLE_TEXT, blocky, logits, trained_tokenizer, twin

import microscale as mx
from microscale import rollout
from microscale.compat import deep_gemm, mslk
from microscale.compat.deep_ep import Buffer, Config, EventOverlap
from microscale.hf import MicroscaleConfig
from microscale.parallel import ExpertParallel

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def assert_near(found, expected, share=1e-4):
    assert (found.float() - expected).norm() <= share * expected.norm()


def stacks(count):
    return [mx.quantize(torch.randn(count, 64, width), "mxfp4") for width in (64, 32)]


def expert_layer(x, gate_up, down, ids, weights):
    gate, up = torch.einsum("tknh,th->tkn", mx.dequantize(gate_up)[ids], x).chunk(2, -1)
    inner = torch.nn.functional.silu(gate) * up * weights[..., None]
    return torch.einsum("tkhf,tkf->th", mx.dequantize(down)[ids], inner)


def test_tensors():
    x = torch.randn(2, 8, 40)
    q = mx.quantize(x=x, format="nvfp4", scale_rule=None)
    same = mx.QuantizedTensor(q.format, q.codes, q.scales, q.shape, global_scale=q.global_scale)
    assert (same.device.type, same.nbytes) == ("cpu", 2 * 8 * 27 + 8)
    assert_near(mx.dequantize(mx.prepare(same.to("cpu"))[1], dtype=torch.bfloat16), x[1], 0.15)


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_matmuls(name):
    (w, down), x, bias = stacks(2), torch.randn(4, 64), torch.randn(64)
    values, (weights, ids) = mx.dequantize(w), torch.rand(4, 2).topk(2)
    expected = x.view(2, 2, 64) @ values.mT
    options = {"activation_format": "mxint8", "out_dtype": torch.float32}
    with mx.use_backend(name):
        found = mx.linear(x, w[0], bias, out=torch.empty(4, 64), **options)
        assert_near(found, x @ values[0].T + bias, 0.02)
        found = mx.grouped_linear(x, w, torch.tensor([2, 4]), out=torch.empty(4, 64), **options)
        assert_near(found, expected.flatten(0, 1), 0.02)
        found = mx.masked_linear(x.view(2, 2, 64), w, torch.tensor([2, 2]), **options)
        assert_near(found, expected, 0.02)
        biases = dict.fromkeys(["gate_up_bias", "down_bias"], torch.zeros(2, 64))
        found = mx.moe(x, w, down, ids, weights, gate="silu", **biases, **options)
        assert_near(found, expert_layer(x, w, down, ids, weights), 0.04)


def test_models(tmp_path):
    original, tokenizer = blocky("mixtral"), trained_tokenizer()
    expected = logits(twin(original, "mxfp4", "mxint8"))
    recipe = mx.Recipe("mxfp4", "mxint8", None, None, None, {"*.q_proj": "mxint8"})
    assert (recipe.experts, recipe.linear) == ("mxfp4", "mxint8")
    assert recipe.embeddings is recipe.activation_format is recipe.scale_rule is None
    model = mx.quantize_model(copy.deepcopy(original), recipe)
    mx.save(model, tmp_path / "a.gguf", tokenizer=tokenizer, force=True, packed=True)
    mx.save(original, tmp_path / "floats")
    config = MicroscaleConfig.from_dict(MicroscaleConfig(recipe, activation_format=None).to_dict())
    for each in (
        mx.load(tmp_path / "a.gguf", mxfp6_proposal=True),
        mx.load(tmp_path / "floats", recipe, "cpu", torch.float32, expert_parallel=None),
        transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "floats", quantization_config=config
        ),
    ):
        assert_near(logits(each), expected)
        assert "mxfp4" in mx.summary(each)

    out = mx.generate(model, [[3]], 1, 1.0, [], seed=0, top_k=1, top_p=0.9, routed_experts=True)
    assert out.token_ids == [[expected[0, 0].argmax()]] and len(out.routed_experts[0]) == 1
    assert abs(out.logprobs[0][0] - expected[0, 0].log_softmax(0).max()) < 1e-3

    calibrated = mx.quantize_model(
        copy.deepcopy(original), recipe, method="gptq", calibration=SAMPLE_TEXT, tokenizer=tokenizer
    )
    options = {"max_tokens": 256, "layers": True, "device": "cpu", "tokenizer": tokenizer}
    nearest, gptq = mx.compare(original, [recipe, calibrated], SAMPLE_TEXT, **options)
    assert 0 < gptq.kl < nearest.kl and gptq.bytes == nearest.bytes and nearest.layer_sqnr
    fields = "name bits_per_weight kl_standard_error kl_p99 perplexity original_perplexity tokens"
    for field in [*fields.split(), "same_top_token", "routing_changed", "tokens_per_second"]:
        assert getattr(nearest, field)


def test_rollout():
    policy = blocky("qwen3_moe")
    rollout.dither(policy)
    engine = rollout.Engine(policy, "mxfp8", "cpu", torch.float32, activation_format=None)
    stream = rollout.quantize_weights(
        policy.named_parameters(), policy.config, "mxfp8", "sglang", peft_config=None, partial=False
    )
    assert engine.update_weights(stream, peft_config=None) == engine.version == 1
    out = engine.generate([[3, 4]], 3, 1.0, [], seed=0, top_k=None, top_p=1.0, routed_experts=False)
    ids = torch.tensor([[3, 4, *out.token_ids[0]]])
    with rollout.straight_through(policy, "mxfp8"):
        assert_near(logits(policy), logits(engine.model))
        scores = policy(ids).logits[:, 1:-1].log_softmax(-1).gather(2, ids[:, 2:, None])[..., 0]
    assert rollout.mismatch(scores, out.logprobs, None, threshold=2)["k3_kl"] < 1e-6
    options = {"mode": "mask", "level": "sequence", "threshold": 2, "lower": 0.5}
    weights = rollout.importance_weights(scores, out.logprobs, None, **options)
    assert_near(weights, torch.ones(1, 3), 1e-3)
    assert "W8A8_MXFP8" in rollout.ascend_description(policy.config, "mxfp8").values()


def test_grpo(tmp_path):
    from datasets import Dataset
    from trl import GRPOConfig

    from microscale.rollout.trl import GRPOTrainer

    def brevity(completions, **_):
        return [-len(text) for text in completions]

    small = {"max_steps": 1, "max_completion_length": 2, "use_cpu": True, "bf16": False}
    prompts = Dataset.from_dict({"prompt": ["def"] * 8})
    trainer = GRPOTrainer(
        *(blocky("llama"), brevity, GRPOConfig(tmp_path, **small), prompts),
        processing_class=trained_tokenizer(),
        quantization="mxfp6",
        straight_through=True,
        dither=False,
    )
    assert trainer.train().global_step == 1
    assert trainer.evaluation_loop(trainer.get_eval_dataloader(prompts), "Trial", True).num_samples


def test_expert_parallel(on_ranks):
    def run(rank):
        torch.manual_seed(0)
        (w, down), x, (weights, ids) = stacks(4), torch.randn(3, 64), torch.rand(3, 4).topk(2)
        ep = ExpertParallel(4, None, dist.group.WORLD, 30.0)
        own = slice(ep.local_experts.start, ep.local_experts.stop)
        expected = torch.einsum("tknh,th,tk->tn", mx.dequantize(w)[ids], x, weights)
        routed = ep.dispatch(x, ids)
        outputs = mx.grouped_linear(routed.tokens, w[own], routed.offsets)
        assert_near(ep.combine(outputs, routed, weights), expected)

        ep = ExpertParallel(4, capacity=3)
        routed = ep.start_dispatch(x, ids).wait()
        outputs = mx.masked_linear(routed.tokens, w[own], routed.counts)
        assert_near(ep.start_combine(outputs, routed, weights).wait(), expected)
        found = ep.moe(x, w[own], down[own], ids, weights, out_dtype=torch.float32, gate="silu")
        assert_near(found, expert_layer(x, w, down, ids, weights))
        return bool(ep.invalid or routed.invalid)

    assert on_ranks(2, run) == [False, False]


def test_deep_ep(on_ranks):
    def run(rank):
        x, ids, weights = torch.randn(1, 128).bfloat16(), torch.tensor([[0, 3]]), torch.ones(1, 2)
        Buffer.set_num_sms(Buffer.num_sms)
        sizes = Config(20, 8, 256).get_nvl_buffer_size_hint(256, 2)
        sizes += Buffer.get_combine_config(2).get_rdma_buffer_size_hint(256, 2)
        buffer = Buffer(None, sizes, Buffer.get_low_latency_rdma_size_hint(4, 128, 2, 4), True)
        per_rank, _, per_expert, is_in_rank, _ = buffer.get_dispatch_layout(ids, 4)
        options = {"config": Buffer.get_dispatch_config(2), "previous_event": Buffer.capture()}
        came, *_, handle, _ = buffer.dispatch(
            x, None, per_rank, None, is_in_rank, per_expert, ids, weights, **options
        )
        y, _, event = buffer.combine(came, handle, async_finish=True)
        event.current_stream_wait()
        assert isinstance(event, EventOverlap) and torch.equal(y, 2 * x)

        buffer.clean_low_latency_buffer(4, 128, 4)
        for each in (buffer, Buffer(None, layout="ascend", timeout=30.0)):
            came, _, handle, *_ = each.low_latency_dispatch(x, ids, 4, 4, use_fp8=False)
            assert torch.equal(each.low_latency_combine(came, ids, weights, handle)[0], 2 * x)
            each.destroy()
        return True

    assert all(on_ranks(2, run))


def test_deep_gemm():
    rows = deep_gemm.get_mk_alignment_for_contiguous_layout()
    x, w, g = torch.randn(rows, 256), torch.randn(128, 256), deep_gemm
    a, layout, counts = g.per_token_cast_to_fp8(x, False), torch.zeros(rows).int(), [rows]
    fp8, fp4 = g.per_block_cast_to_fp8(w, False), g.per_token_cast_to_fp4(w, True, 32)

    def check(gemm, a, b, *groups):
        gemm(a, b, d := torch.zeros(*a[0].shape[:-1], 128, dtype=torch.bfloat16), *groups)
        assert g.calc_diff(d.view(rows, -1), x @ w.T) < 0.02

    check(g.fp8_gemm_nt, a, fp8)
    check(g.fp8_fp4_gemm_nt, a, fp4)
    masked, fp8, fp4 = (tuple(part[None] for part in pair) for pair in (a, fp8, fp4))
    counts = torch.tensor(counts).int()
    check(g.m_grouped_fp8_gemm_nt_contiguous, a, fp8, layout)
    check(g.m_grouped_fp8_fp4_gemm_nt_contiguous, a, fp4, layout)
    check(g.m_grouped_fp8_fp4_gemm_nt_contiguous_sm90_fused_wgmma, a, fp4, layout)
    check(g.m_grouped_fp8_gemm_nt_masked, masked, fp8, counts, rows)
    check(g.m_grouped_fp8_fp4_gemm_nt_masked, masked, fp4, counts, rows)
    check(g.m_grouped_fp8_fp4_gemm_nt_masked_sm90_fused_wgmma, masked, fp4, counts, rows)


def test_mslk():
    x, w = torch.randn(8, 256), mx.quantize(torch.randn(64, 256), "mxfp4")
    (scales, codes), blocked = mslk.to_mxfp8(x), mslk.to_blocked(w.scales)
    assert torch.equal(mslk.from_blocked(blocked, 64, 8), w.scales)
    found = mslk.mx8mx4bf16(codes, w.codes, mslk.to_blocked(scales), blocked, None)
    assert_near(found, x @ mx.dequantize(w).T, 0.05)
