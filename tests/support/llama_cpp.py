"""Runs llama.cpp's converter, which `make build/llama.cpp` fetches, in a process of its own.

The converter knows tokenizers by their hashes, so it is told that the tests' one is GPT-2's.
"""

import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "build" / "llama.cpp"


def convert(folders, kind, *, with_mmproj=False):
    """Writes `model.gguf`, and maybe `mmproj.gguf`, beside each checkpoint.

    `kind` is F32, MOSTLY_Q8_0 or the like.
    """
    assert SOURCE.is_dir(), "This needs llama.cpp's converter: make build/llama.cpp."
    command = [sys.executable, "-m", __name__, kind, "mmproj" * with_mmproj, *map(str, folders)]
    subprocess.run(command, check=True, cwd=SOURCE.parents[1])


def _main(kind, with_mmproj, *folders):
    sys.path[:0] = [str(SOURCE), str(SOURCE / "gguf-py")]
    import conversion
    import gguf
    from conversion.base import ModelBase, ModelType, get_model_architecture

    for folder in map(Path, folders):
        architecture = get_model_architecture(ModelBase.load_hparams(folder, False), ModelType.TEXT)
        converter = conversion.get_model_class(architecture)
        converter.set_vocab = converter._set_vocab_gpt2
        converter.get_vocab_base_pre = lambda *_: "gpt-2"
        has_head = "mtp_num_hidden_layers" in (folder / "config.json").read_text()
        converter.no_mtp = "Qwen3_5" in architecture and not has_head  # transformers saves none
        converter(folder, gguf.LlamaFileType[kind], folder / "model.gguf", eager=True).write()
        if with_mmproj:
            architecture = get_model_architecture(
                ModelBase.load_hparams(folder, False), ModelType.MMPROJ
            )
            converter = conversion.get_model_class(architecture, mmproj=True)
            converter(folder, gguf.LlamaFileType[kind], folder / "mmproj.gguf", eager=True).write()


if __name__ == "__main__":
    _main(*sys.argv[1:])
