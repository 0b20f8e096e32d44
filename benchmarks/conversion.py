"""Time and peak memory of `quantize` and `convert`, on a model and on a deeper copy of it.

python benchmarks/conversion.py MODEL SCRATCH_FOLDER [TIMES_AS_DEEP]
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

DEEPEN = "--deepen"


def deepen(model: str, target: Path, times: int) -> None:
    """Writes a copy of the model with its layers repeated, one shard per layer."""
    from safetensors.torch import save_file

    from microscale.checkpoints.folders.files import Folder
    from microscale.checkpoints.folders.shards import open_shards

    folder = Folder(model)
    tensors, settings = open_shards(folder).tensors, folder.settings()
    layers, weight_map = settings["num_hidden_layers"], {}
    target.mkdir()
    folder.vocabulary().save(target)
    for layer in range(-1, layers * times):
        old, new = f".layers.{layer % layers}.", f".layers.{layer}."
        keys = [key for key in tensors if (old in key if layer >= 0 else ".layers." not in key)]
        shard = {key.replace(old, new): tensors[key].read() for key in keys}
        save_file(shard, target / f"{layer + 1}.safetensors")
        weight_map |= dict.fromkeys(shard, f"{layer + 1}.safetensors")
    (target / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    settings["num_hidden_layers"] *= times
    (target / "config.json").write_text(json.dumps(settings))


def measure(*arguments: str | Path) -> None:
    os.sync()
    start, quiet = time.perf_counter(), subprocess.DEVNULL
    command = [sys.executable, "-m", "microscale", *map(str, arguments)]
    child = subprocess.Popen(command, stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, f"{command} failed"
    words = " ".join(Path(argument).name for argument in arguments)
    print(f"{time.perf_counter() - start:6.1f} s {usage.ru_maxrss / 976.6:5.0f} MB  {words}")


def main(model: str, scratch: Path, times: int) -> None:
    scratch.mkdir()
    if times > 1:  # Deepen in another process, because children inherit this one's peak memory.
        deep = scratch / "deep"
        subprocess.run([sys.executable, __file__, DEEPEN, model, deep, str(times)], check=True)
        model = str(deep)
    for name in ("folder", "file.gguf"):
        measure("quantize", model, "-o", scratch / name, "--recipe", "mxfp4_moe")
    shutil.rmtree(scratch / "deep", ignore_errors=True)
    measure("convert", scratch / "folder", "-o", scratch / "again.gguf")
    shutil.rmtree(scratch / "folder")
    measure("convert", scratch / "file.gguf", "-o", scratch / "again")
    measure("convert", scratch / "file.gguf", "-o", scratch / "plain", "--dequantize")
    shutil.rmtree(scratch)


if __name__ == "__main__":
    if sys.argv[1] == DEEPEN:
        deepen(sys.argv[2], Path(sys.argv[3]), int(sys.argv[4]))
    else:
        main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]) if len(sys.argv) > 3 else 1)
