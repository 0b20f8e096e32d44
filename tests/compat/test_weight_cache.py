"""Prepared weights are kept only while they are current. An uncached call is the reference."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import microscale as mx
from microscale import compat
from microscale.compat import _watch, _weight_cache, mslk
from microscale.compat import deep_gemm as dg

N, K = 512, 1024  # Both the codes and the scales are too large to be compared whole.
A = torch.ones(1, K).to(torch.float8_e4m3fn), torch.ones(1, K // 128)


def weights(*stack):
    codes = torch.randint(-128, 128, (*stack, N, K // 2), dtype=torch.int8)
    return codes, 2.0 ** torch.randint(-2, 3, (*stack, N, K // 32))


def gemm(b):
    dg.fp8_fp4_gemm_nt(A, b, d := torch.empty(1, len(b[0])))
    return d[0]


def assert_current(b):
    """The sums are of small multiples of 1/8, so they are exact in any order."""
    q = mx.QuantizedTensor("fp4_g32", b[0].view(torch.uint8), b[1])
    assert torch.equal(gemm(b), mx.dequantize(q).sum(-1))


@pytest.fixture(autouse=True)
def prepared(monkeypatch):
    """Holds a weak reference to each tensor that the cache has prepared."""
    made = []

    def prepare(q):
        made.append(weakref.ref(q := mx.prepare(q)))
        return q

    monkeypatch.setattr(_weight_cache, "prepare", prepare)
    compat.set_weight_cache()
    yield made
    compat.set_weight_cache()


@pytest.fixture
def unsampled(monkeypatch):
    """Leaves the other checks to stand alone."""
    monkeypatch.setattr(_watch, "_sampler", lambda *_: bytes)


def test_views_made_on_each_call_share_an_entry(prepared):
    codes, scales = weights(2)
    for _ in range(2):
        for group in range(2):
            assert_current((codes[group].view(torch.uint8), scales.detach()[group]))
            with torch.inference_mode():
                assert_current((codes[group], scales[group]))
    assert len(prepared) == 4
    assert codes._version == scales._version == 0


def test_views_of_one_address_differ(unsampled):
    codes, scales = weights()
    for rows in (slice(256), slice(128), slice(None, None, 2)):
        assert_current((codes[rows], scales[rows]))
    assert_current((codes[::2], scales[1::2]))


def test_the_recipe_is_part_of_the_key():
    a, d = (A[0][:, :128], A[1][:, :1]), torch.empty(2, 1, 1)
    b = a[0], torch.tensor([[127, 128, 128, 128]], dtype=torch.uint8).view(torch.int32)
    dg.fp8_gemm_nt(a, b, d[0])
    dg.fp8_gemm_nt(a, b, d[1], recipe_a=(1, 128), recipe_b=(1, 32))
    assert d.flatten().tolist() == [128, 224]


def write_with_our_kernel(b):
    mx.linear(torch.full((1, 32), 2.0), mx.quantize(torch.ones(32, 32), "mxfp4"), out=b[1][7:8])


WRITES = {
    "one code": lambda b: b[0][3, 5].add_(1),
    "one scale": lambda b: b[1][3].mul_(2),
    "another dtype": lambda b: b[0].view(torch.uint8)[3, 5].add_(1),
    "detached": lambda b: b[1].detach()[3].mul_(2),
    "in inference mode": torch.inference_mode()(lambda b: b[1][3].mul_(2)),
    "through .data": lambda b: b[0].data[3, 5].add_(1),
    "another dtype, in inference mode": torch.inference_mode()(
        lambda b: b[0].view(torch.uint8)[3, 5].add_(1)
    ),
    "through NumPy": lambda b: b[1].numpy()[3].__imul__(2),
    "out=": write_with_our_kernel,
    "new data": lambda b: setattr(b[0], "data", b[0].flip(0)),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("passed", [lambda t: t, lambda t: t[:], lambda t: t.data])
def test_the_smallest_write(unsampled, write, passed):
    b = weights()
    before = gemm([passed(part) for part in b])
    WRITES[write](b)
    assert_current([passed(part) for part in b])
    assert not torch.equal(gemm(b), before)


def test_a_repeated_call_reads_the_weights_only_after_a_pointer_was_taken(prepared, monkeypatch):
    codes, scales = weights(2)
    hashes, digest = [], _watch.xxhash.xxh3_128_digest
    monkeypatch.setattr(_watch.xxhash, "xxh3_128_digest", lambda m: hashes.append(1) or digest(m))
    for turn, expected in enumerate([4, 4, 6, 6]):
        if turn == 2:
            codes.data_ptr()
        for group in range(2):
            gemm((codes[group], scales[group]))
        assert (len(hashes), len(prepared)) == (expected, 2)


def test_one_view_does_not_hide_a_write_from_another(unsampled):
    codes, scales = weights(3)
    for _ in range(3):
        for group in range(3):
            gemm((codes[group], scales[group]))
        codes.data[1:, 3, 5] += 1
        results = [gemm((codes[group], scales[group])) for group in range(3)]
        with mx.use_backend("reference"):
            assert all(torch.equal(results[g], gemm((codes[g], scales[g]))) for g in range(3))


@pytest.mark.parametrize("when", ["before", "after"])
def test_memory_that_numpy_shares(unsampled, when):
    codes, scales = weights()
    if when == "after":
        gemm((codes, scales))
    array = codes.numpy()
    for _ in range(3):
        before = gemm((codes, scales))
        array[3, 5] += 1
        assert gemm((codes, scales))[3] != before[3]


def test_a_pointer_that_was_taken_earlier():
    codes, scales = weights()
    alias = torch.from_dlpack(codes.__dlpack__())
    before = gemm((codes, scales))
    alias[200:232] = 0
    assert before[200:232].any() and not gemm((codes, scales))[200:232].any()


def test_weights_can_be_resized_once_they_are_out_of_the_cache():
    for release in (lambda b: compat.clear_weight_cache(), list.pop):
        gemm(b := list(weights()))
        release(b)
        assert b[0].resize_(2 * N, K).fill_(1).all()


def test_a_reused_address(unsampled):
    codes, scales = weights()
    memory, tensor = codes.numpy(), torch.empty(0, dtype=torch.int8)
    for _ in range(2):  # Only the storage is new: the address and the version counter are not.
        memory[3, 5] ^= 1
        old, tensor.data = tensor.data, torch.from_numpy(memory)
        assert_current((tensor, scales))
    assert old.data_ptr() == tensor.data_ptr()


@pytest.mark.parametrize("part", [0, 1])
def test_an_entry_goes_with_its_tensors(prepared, part):
    b = list(weights())
    gemm([own[1:] for own in b])
    assert prepared[0]() is not None
    del b[part]
    assert prepared[0]() is None


def test_inference_tensors(unsampled, prepared):
    with torch.inference_mode():
        b = weights()
        for _ in range(2):
            b[0][3, 5] += 1
            assert_current(b), assert_current(b)
    assert len(prepared) == 2


def test_the_limit(prepared):
    first, second, third = weights(), weights(), weights()
    compat.set_weight_cache(int(2.5 * N * K * 17 / 32))
    for b in (first, second, first):
        gemm(b)
    with pytest.warns(match="do not fit"):
        assert_current(third)
    assert [own() is not None for own in prepared] == [True, False, True]
    compat.set_weight_cache(1000)
    with pytest.warns(match="do not fit"):
        assert_current(first)
    compat.set_weight_cache(0)
    assert_current(first)
    assert [own() for own in prepared] == [None] * 4
    with pytest.raises(ValueError, match="max_bytes is -1"):
        compat.set_weight_cache(-1)


@pytest.mark.parametrize("is_traced", [False, True])
def test_tracing_and_other_backends_get_no_copy(prepared, is_traced):
    with FlopCounterMode(display=False) if is_traced else mx.use_backend("reference"):
        assert_current(weights())
    assert not prepared


def test_threads_share_an_entry(prepared):
    b = weights()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(assert_current, [b] * 16))
    assert len(prepared) == 1


def test_mslk(prepared, unsampled):
    x_scale, xq = mslk.to_mxfp8(torch.ones(1, 64))
    w = mx.quantize(torch.ones(2, 64), "mxfp4")
    arguments = xq, w.codes, mslk.to_blocked(x_scale), mslk.to_blocked(w.scales)
    assert [mslk.mx8mx4bf16(*arguments).tolist() for _ in range(2)] == [[[64, 64]]] * 2
    assert len(prepared) == 1
    arguments[3][0] += 1
    assert mslk.mx8mx4bf16(*arguments).tolist() == [[96, 64]]
