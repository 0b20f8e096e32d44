"""Runs the Python examples of the README and the docs, with a tiny model in place of Granite."""

import re
from pathlib import Path

import pytest
from tiny_models import blocky, trained_tokenizer

from microscale.models.recipe import to_recipe

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    found = re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/python.md",
        "docs/checkpoints.md",
        "docs/accuracy.md",
        "docs/generation.md",
        "docs/rollout.md",
    ],
)
@pytest.mark.filterwarnings("ignore:stock transformers")
def test_python_examples(page, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocky("granitemoe").bfloat16().save_pretrained(tmp_path)
    trained_tokenizer().save_pretrained(tmp_path)
    code = "\n".join(blocks(page, "python"))
    exec(code.replace("ibm-granite/granite-3.1-1b-a400m-instruct", str(tmp_path)), {})
    assert "of weights packed" in capsys.readouterr().out


def test_the_recipe_file(tmp_path):
    (tmp_path / "recipe.toml").write_text(blocks("docs/python.md", "toml")[0])
    assert to_recipe(tmp_path / "recipe.toml").overrides["*.o_proj"] is None
