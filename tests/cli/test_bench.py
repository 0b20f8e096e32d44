import json

import pytest
from tiny_models import blocky, trained_tokenizer


def test_bench_codec_gives_the_published_error(command):
    status, out, _ = command("bench", "codec", "--quick", "--json")
    rows = {(row["kernel"], row.get("format")): row for row in json.loads(out)["tables"][0]["rows"]}
    assert status == 0
    assert rows["microscale", "mxfp4"]["sqnr_db"] == pytest.approx(19.02, abs=0.2)
    assert rows["torchao", "mxfp4"]["sqnr_db"] == pytest.approx(18.79, abs=0.2)


@pytest.mark.parametrize(
    ("arguments", "headings"),
    [
        (["linear"], ["GOP/s", "SQNR", "torchao"]),
        (["linear", "--published"], ["TFLOPS", "SQNR", "quantize x"]),
        (["grouped"], ["masked", "× FP8", "SQNR"]),
        (["grouped", "--published"], ["contiguous", "groups", "diff"]),
        (["moe"], ["PyTorch", "SQNR"]),
    ],
)
def test_bench_prints_tables_and_a_plot(command, tmp_path, arguments, headings):
    status, out, _ = command("bench", *arguments, "--quick", "--plot", tmp_path / "roofline.png")
    assert status == 0 and all(heading in out for heading in headings)
    assert (tmp_path / "roofline.png").read_bytes().startswith(b"\x89PNG")


def test_bench_generate(command, tmp_path):
    blocky("mixtral").save_pretrained(tmp_path)
    trained_tokenizer().save_pretrained(tmp_path)
    status, out, _ = command("bench", "generate", "--model", tmp_path, "--quick", "--json")
    rows = [row for row in json.loads(out)["tables"][0]["rows"] if row["engine"] == "microscale"]
    assert status == 0 and [row["weights"] for row in rows] == ["mxfp4_moe"] * 5
    assert all(row["tokens_per_s"] > 0 for row in rows)


def test_bench_rollout(command, tmp_path):
    blocky("mixtral").save_pretrained(tmp_path)
    trained_tokenizer().save_pretrained(tmp_path)
    status, out, _ = command("bench", "rollout", "--model", tmp_path, "--quick", "--json")
    syncing, sampling = (table["rows"] for table in json.loads(out)["tables"])
    assert status == 0 and [row["weights"] for row in syncing] == ["mxfp8", "bfloat16"]
    peers = [row["over_transformers"] for row in sampling if row["engine"] == "transformers"]
    assert len(sampling) == 4 and max(peers) == 1
