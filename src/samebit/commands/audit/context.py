"""The servers and the reference model that an audit's checks use."""

from dataclasses import dataclass

from samebit.commands.audit.deployment import CannotRunError, Deployment
from samebit.commands.audit.reference import Reference
from samebit.commands.audit.requests import MAX_WIDTH, BaseRequest
from samebit.commands.audit.target import Target


@dataclass
class AuditContext:
    """What all checks share: the audited server, a second server and a reference model."""

    server: Deployment
    against: Deployment | None = None
    reference: Reference | None = None
    hidden_size: int | None = None

    @property
    def target(self) -> Target:
        return self.server.target

    def server_of(self, request: BaseRequest) -> Deployment:
        if request.to == "url":
            return self.server
        if self.against is None:
            raise CannotRunError("It needs a second server, from --against.")
        return self.against

    def embedding_width(self, recorded: int | None = None) -> int:
        """Returns the model's hidden size. It is never guessed: a wrong one has crashed servers."""
        listed = self.target.card.get("hidden_size")
        of_reference = self.reference and self.reference.model.hidden_size
        for width in (self.hidden_size, listed, of_reference, recorded):
            if isinstance(width, int) and 0 < width <= MAX_WIDTH:
                return width
        raise CannotRunError(
            "The width of the model's embeddings is not known. If the server takes prompt_embeds, "
            "give --hidden-size or --reference."
        )
