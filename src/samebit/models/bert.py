"""BERT, and RoBERTa and XLM-RoBERTa, which differ from it in how they count positions."""

from typing import ClassVar

from pydantic import NonNegativeInt, PositiveInt

from samebit.backends.base import Ops, Tensor
from samebit.models.base import Weights
from samebit.models.config import EncoderConfig
from samebit.models.layers.encoder import AttentionNames, Encoder


class BertConfig(EncoderConfig):
    """The `config.json` of a BERT model."""

    architecture = "BertModel"
    model_type = "bert"
    classifier_names = ("pooler.dense", "classifier")

    type_vocab_size: PositiveInt = 2


class RobertaConfig(BertConfig):
    """The `config.json` of a RoBERTa model."""

    architecture = "RobertaModel"
    model_type = "roberta"
    classifier_names = EncoderConfig.classifier_names

    pad_token_id: NonNegativeInt = 1

    @property
    def padding_id(self) -> int:
        return self.pad_token_id


class XlmRobertaConfig(RobertaConfig):
    """The `config.json` of an XLM-RoBERTa model."""

    architecture = "XLMRobertaModel"
    model_type = "xlm-roberta"


class Bert(Encoder):
    """The BERT model family."""

    config_class: ClassVar[type[EncoderConfig]] = BertConfig
    attention_names = AttentionNames(
        "self.query", "self.key", "self.value", "output.dense", "output.LayerNorm"
    )

    def __init__(self, config: BertConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        shape = (config.type_vocab_size, config.hidden_size)
        self.token_types = weights.vector("embeddings.token_type_embeddings.weight", *shape)

    def embed(self, ops: Ops) -> Tensor:
        types = ops.look_up(self.token_types, "token_type")
        return ops.elementwise("add", super().embed(ops), types)


class Roberta(Bert):
    """The RoBERTa model family."""

    config_class = RobertaConfig


class XlmRoberta(Bert):
    """The XLM-RoBERTa model family."""

    config_class = XlmRobertaConfig
