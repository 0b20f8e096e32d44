import pytest

import microscale as mx
from microscale.models.recipe import to_recipe

TOML = """# größer
experts = "MXFP4"
linear = "mxint8"
embeddings = "none"

[overrides]
"*.layers.0.*" = "mxfp6"
"*.o_proj" = "none"
"""


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_toml_file(tmp_path, encoding, newline):
    path = tmp_path / "recipe.toml"
    path.write_text(TOML, encoding=encoding, newline=newline)
    expected = mx.Recipe("MXFP4", "mxint8", overrides={"*.layers.0.*": "mxfp6", "*.o_proj": None})
    assert to_recipe(path) == to_recipe(str(path)) == expected


def test_names():
    assert to_recipe("mxfp6_e3m2_MOE") == mx.Recipe("mxfp6_e3m2", "mxint8", "mxint8")
    assert to_recipe("nvfp4", "mxint8") == mx.Recipe("nvfp4", "nvfp4", activation_format="mxint8")
    with pytest.raises(ValueError, match=r"'mxfp5_moe'.*mxfp4.*_moe"):
        to_recipe("mxfp5_moe")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b'expert = "mxfp4"', "unknown key 'expert'.*experts, linear"),
        (b"experts = 4", "unknown experts format 4"),
        (b"experts = mxfp4", "line 1"),
        (b'overrides = "mxfp4"', "must map patterns to formats"),
        (b'[overrides]\nmodel.norm = "mxfp4"', "override 'model'"),
        (b'experts = "nvfp4"\nscale_rule = "floor"', "nvfp4 has no scale_rule 'floor'"),
        (b'activation_format = "int8"', "unknown activation_format 'int8'"),
        (TOML.encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_files(tmp_path, contents, message):
    path = tmp_path / "recipe.toml"
    path.write_bytes(contents)
    with pytest.raises(ValueError, match=f"recipe.toml.*{message}"):
        to_recipe(path)
