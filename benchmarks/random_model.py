"""Writes a checkpoint of random weights, to time a model whose real ones are not at hand.

python -m benchmarks.random_model CONFIG_FOLDER TOKENIZER_FOLDER OUT
"""

import shutil
import sys
from pathlib import Path


def main(config_folder, tokenizer_folder, out):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(config_folder).get_text_config()
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(out)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path(tokenizer_folder, name), out)


if __name__ == "__main__":
    main(*sys.argv[1:])
