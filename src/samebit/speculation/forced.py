"""Drafts the tokens that a grammar forces."""

from collections.abc import Mapping

from samebit.scheduler.sequence import Sequence
from samebit.speculation.drafter import Drafter, DraftToken


class ForcedDrafter(Drafter):
    """Proposes a token wherever the grammar's mask allows only that one."""

    def propose(self, drafts: Mapping[Sequence, list[int]]) -> dict[Sequence, DraftToken]:
        proposals = {}
        for sequence, so_far in drafts.items():
            mask = sequence.allowed_bits(so_far)
            if mask and mask.count(0) == len(mask) - 1:
                bits = int.from_bytes(mask, "little")
                if bits.bit_count() == 1:
                    proposals[sequence] = DraftToken(bits.bit_length() - 1, 0, prior=1.0)
        return proposals
