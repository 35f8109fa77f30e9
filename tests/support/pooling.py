"""Tiny embedding models and rerankers, as sentence-transformers saves them, and texts for them."""

import json
import string

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from samebit.loading.model_config import parse_config
from samebit.models.families import ENCODERS
from tests.support.answers import PROSE
from tests.support.checkpoints import numbers, tiny_config, tiny_tensors, write_checkpoint
from tests.support.tokenizers import CHATML, bpe, save
from tests.support.unloaded import ShapeList

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
LIMIT, HIDDEN = 300, 72
# Their lengths cross the edges of tiles, blocks and segments. The tokenizers spell most letters.
TEXTS = [PROSE[7 * n : 7 * n + length] for n, length in enumerate((40, 1, 0, 280, 17, 160, 65, 3))]
QUERY = "Why is there a tide?"
_STEMS = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta", "mpnet": "MPNet"}


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))


def write_modules(folder, mode="mean", *, after=("Normalize",), **settings):
    """`settings` are those of config_sentence_transformers.json."""
    kinds = ["Transformer", "Pooling", *after]
    write_json(
        folder / "modules.json",
        [
            {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else ""}
            | {"type": f"sentence_transformers.models.{kind}"}
            for i, kind in enumerate(kinds)
        ],
    )
    write_json(
        folder / "1_Pooling/config.json", {"embedding_dimension": HIDDEN, "pooling_mode": mode}
    )
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": LIMIT})
    write_json(folder / "config_sentence_transformers.json", settings)
    if "Dense" in after:
        write_json(folder / "2_Dense/config.json", {"in_features": HIDDEN, "out_features": 21})
        dense = {"linear.weight": numbers("w", 21, HIDDEN) / 4, "linear.bias": numbers("b", 21)}
        save_file(dense, folder / "2_Dense/model.safetensors")
    return folder


def write_encoder(folder, family="bert", *, scores=False, **changes):
    """Without `scores`, it still needs `write_modules`."""
    config = {
        "model_type": family,
        "vocab_size": 211,
        "hidden_size": HIDDEN,
        "intermediate_size": 139,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": LIMIT + 22,
        "pad_token_id": 1,
    } | changes
    ENCODERS[family](parsed := parse_config(config), weights := ShapeList())
    prefix, head = family.removeprefix("xlm-") + "." if scores else "", "Model"
    shapes = {prefix + name: shape for name, shape in weights.shapes.items()}
    if scores:
        inner, outer = parsed.classifier_names
        inner, head = prefix + inner if family == "bert" else inner, "ForSequenceClassification"
        shapes |= {f"{inner}.weight": (HIDDEN, HIDDEN), f"{inner}.bias": (HIDDEN,)}
        shapes |= {f"{outer}.weight": (1, HIDDEN), f"{outer}.bias": (1,)}
        config = {"id2label": {"0": "relevant"}} | config
    tensors = {
        name: ("LayerNorm.weight" in name)
        + numbers(name, *shape) / (4 if "relative" not in name else 1)
        for name, shape in shapes.items()
    }
    config["architectures"] = [_STEMS[family] + head]
    return write_checkpoint(folder, config, tensors, lambda own: _write_word_pieces(own, family))


def write_qwen3(folder, *, scores=False):
    """The shape of Qwen3-Embedding's files, or of the first revision of Qwen3-Reranker's."""
    config = tiny_config("qwen3", tie_word_embeddings=True, max_position_embeddings=1024)
    tensors = tiny_tensors(config, np.float32)
    if scores:
        return write_checkpoint(folder, config, tensors, write_qwen_tokenizer)
    bare = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    write_checkpoint(folder, config, bare, lambda own: write_qwen_tokenizer(own, ends=True))
    return write_modules(folder, "lasttoken", prompts={"query": "Query: ", "document": ""})


def write_qwen_tokenizer(folder, ends=False):
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    alphabet = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(bpe(alphabet, ["y e", "ye s", "n o", "Ġ t", "h e", "Ġt he"]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    if ends:
        tokenizer.post_processor = processors.TemplateProcessing(
            "$A <|endoftext|>", special_tokens=[(special[0], 0)]
        )
    save(tokenizer, folder, special, CHATML, pad_token=special[0])


def _write_word_pieces(folder, family):
    special, letters = ["<s>", "<pad>", "</s>", "<unk>"], string.ascii_lowercase + string.digits
    tokens = [*special, *letters, *string.punctuation, *(f"##{x}" for x in letters), "the", "tide"]
    tokenizer = Tokenizer(models.WordPiece({t: i for i, t in enumerate(tokens)}, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    pair = "<s> $A </s> $B:1 </s>:1" if family == "bert" else "<s> $A </s> </s> $B </s>"
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", pair, [("<s>", 0), ("</s>", 2)]
    )
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * (family == "bert")]
    more = {"pad_token": "<pad>", "model_max_length": LIMIT, "model_input_names": inputs}
    tokenizer.add_special_tokens(["<pad>"])
    save(tokenizer, folder, ["<unk>", "<s>", "</s>"], None, **more)


# Each kind of model, with the settings that it needs.
KINDS = {
    "bert": (lambda own: write_modules(write_encoder(own)), {}),
    "bert, cls": (lambda own: write_modules(write_encoder(own), "cls", after=()), {}),
    "bert, last": (lambda own: write_modules(write_encoder(own), "lasttoken"), {}),
    "roberta, max, dense": (
        lambda own: write_modules(
            write_encoder(own, "roberta"), "max", after=("Dense", "Normalize")
        ),
        {},
    ),
    "xlm-roberta": (lambda own: write_modules(write_encoder(own, "xlm-roberta")), {}),
    "mpnet": (lambda own: write_modules(write_encoder(own, "mpnet")), {}),
    "qwen3": (write_qwen3, {}),
    "bert reranker": (lambda own: write_encoder(own, scores=True), {}),
    "xlm-roberta reranker": (
        lambda own: write_encoder(own, "xlm-roberta", scores=True, type_vocab_size=1),
        {},
    ),
    "mpnet reranker": (lambda own: write_encoder(own, "mpnet", scores=True), {}),
    "qwen3 reranker": (lambda own: write_qwen3(own, scores=True), {"convert": "classify"}),
}


def results(llm, texts=TEXTS, **options):
    """Each text's vector, or its score, as a row of float32."""
    if llm._model.task == "embed":
        rows = [output.outputs.embedding for output in llm.embed(texts, **options)]
    else:
        rows = [[output.outputs.score] for output in llm.score(QUERY, texts, **options)]
    assert np.array(rows, np.float32).tolist() == rows
    return np.array(rows, np.float32)


def extra_models(folders):
    """The values of --extra-model for an embedder and a reranker."""
    kinds = {"embedder": "bert", "reranker": "bert reranker"}
    return [
        json.dumps({"model": str(folders[kinds[name]]), "served_model_name": name})
        for name in kinds
    ]
