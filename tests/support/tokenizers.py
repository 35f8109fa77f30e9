"""Small tokenizers of the two kinds that real models use."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

EOS = 2
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# It writes its own BOS, as Llama's and Mistral's templates do.
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'user' %}[INST] {{ m.content | trim }} [/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content | trim }}{{ eos_token }}"
    "{% else %}{{ raise_exception('Only user and assistant roles are supported') }}{% endif %}"
    "{% endfor %}"
)


def write_byte_level(folder):
    """269 tokens: three special ones, the bytes, and a few merges."""
    merges = ["Ġ t", "h e", "Ġt he", "i n", "Ġ a", "e r", "o n", "r e", "a t", "Ġ w"]
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokenizer = Tokenizer(bpe([*special, *sorted(pre_tokenizers.ByteLevel.alphabet())], merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    save(tokenizer, folder, special, CHATML)


def write_sentencepiece(folder):
    """In the manner of Llama 2: a BOS, a mark for spaces, and bytes for what has no piece."""
    merges = ["▁ t", "h e", "▁t he", "i n", "▁ a", "▁ w", "o r", "▁w or", "l d", "▁wor ld", "▁ ▁"]
    special = ["<unk>", "<s>", "</s>"]
    alphabet = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theinaworld"]
    tokenizer = Tokenizer(bpe(alphabet, merges, byte_fallback=True, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    save(tokenizer, folder, special, INSTRUCT)


def bpe(alphabet, merges, **options):
    tokens = [*alphabet, *(merge.replace(" ", "") for merge in merges)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return models.BPE(vocabulary, [tuple(merge.split()) for merge in merges], **options)


def save(tokenizer, folder, special, template, **more):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.add_special_tokens(special)
    # Through Python's json, so that the bytes do not depend on the library's pretty-printer.
    (folder / "tokenizer.json").write_text(
        json.dumps(json.loads(tokenizer.to_str()), sort_keys=True)
    )
    settings = dict(zip(("unk_token", "bos_token", "eos_token"), special, strict=True))
    settings |= {"chat_template": template, "tokenizer_class": "PreTrainedTokenizerFast"} | more
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
