"""A helper for PyTorch trainers that learn from samebit's rollouts."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


def on_policy_logprobs(trainer: "torch.Tensor", sampled: "torch.Tensor") -> "torch.Tensor":
    """Returns float32 logprobs with the values of `sampled` and the gradients of `trainer`.

    Both hold the logprobs of the same tokens under the same weights and temperature. The gradients
    are still those of the trainer's own arithmetic. See docs/guides/rl.md.
    """
    if trainer.shape != sampled.shape:
        raise ValueError(f"The shapes differ: {[*trainer.shape]} and {[*sampled.shape]}.")
    if sampled.element_size() < 4:
        raise ValueError(f"sampled is {sampled.dtype}, which has rounded it. Keep it as float32.")
    finite = trainer.float().masked_fill(~trainer.isfinite(), 0)  # such as padding
    return sampled.detach().to(finite) + (finite - finite.detach())
