"""A checkpoint's multi-token prediction (MTP) head, as Qwen3.5 has one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from samebit.backends.base import Backend, CacheLayer, Floats, Matrix, Ops, Tensor
from samebit.errors import ModelError
from samebit.models.base import Weights
from samebit.models.layers.decoder import Decoder
from samebit.models.layers.draft_rows import rms_normalized, run_alone
from samebit.step import ModelInput


class MtpHead:
    """A `Model` of one layer. From a hidden state and the next token, it gives the next state.

    It is fed only prompt embeddings, which `inputs` makes. It has no LM head of its own.
    """

    lm_head: Matrix | None = None

    def __init__(
        self, target: Decoder[Any], weights: Weights, backend: Backend, max_rows: int
    ) -> None:
        size, self._epsilon = target.config.hidden_size, target.config.rms_norm_eps
        if (layer := target.draft_layer(weights, "mtp.layers.0")) is None:
            raise ModelError("samebit does not implement this family's.")
        self._layer = layer
        self._input_norms = [
            weights.vector(f"mtp.pre_fc_norm_{part}.weight", size)
            for part in ("embedding", "hidden")
        ]
        self._fc = weights.linear("mtp.fc", size, 2 * size, bias=False)
        self._norm = target.norm_class(weights, "mtp.norm", size, self._epsilon)
        self._no_table = backend.matrix("float32", 1, 2 * size)
        self._embed = backend.compile(target.embed, max_rows)
        self.cache_specs, self.logit_cap = [layer.attention.spec], target.logit_cap

    def inputs(self, token_ids: Sequence[int], hidden: Floats) -> Floats:
        """Returns a row for each token, given the hidden state that it was sampled from."""
        run_alone(self._embed, ModelInput(0, tuple(token_ids)))
        parts = (self._embed.output(range(len(token_ids))), hidden)
        pairs = zip(parts, self._input_norms, strict=True)
        return np.hstack([rms_normalized(x, self._epsilon) * (1 + weight) for x, weight in pairs])

    def __call__(self, ops: Ops, caches: Sequence[CacheLayer]) -> Tensor:
        (x,) = ops.linear(ops.embed(self._no_table), self._fc)
        return self._norm(ops, self._layer(ops, x, caches[0]))
