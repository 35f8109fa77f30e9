"""The requests that checks send. `Target` and `Embedder` put them in a server's dialect."""

import base64
import io
import secrets
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from samebit.processing.torch_file import write_torch_tensor

MAX_WIDTH, MAX_TOKENS = 2**16, 1024
Text = Annotated[str, Field(max_length=2**15)]


class StrictModel(BaseModel):
    """The pydantic base class of what `--replay` reads from a report, with bounded fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Message(StrictModel):
    """One message of a chat request."""

    role: Literal["user", "assistant"]
    content: Text


class Embeddings(StrictModel):
    """The seed and shape from which a request's random prompt embeddings are generated.

    `sign` multiplies every row but the last, which a server never takes from its cache.
    """

    seed: int = Field(ge=0)
    rows: int = Field(ge=1, le=256)
    width: int = Field(ge=1, le=MAX_WIDTH)
    sign: Literal[1, -1] = 1

    def payload(self) -> str:
        # NumPy keeps this generator's numbers the same in all its versions.
        rows = np.random.RandomState(self.seed).normal(0, 0.05, (self.rows, self.width))
        rows[:-1] *= self.sign
        return base64.b64encode(write_torch_tensor(rows.astype(np.float32))).decode()


class Picture(StrictModel):
    """The seed of a picture of coloured stripes.

    Its variants have the same bytes of pixels, which is all that some caches have hashed. It is
    narrow, so that it makes few tiles.
    """

    seed: int = Field(ge=0, lt=2**32)
    variant: Literal["plain", "recoloured", "reshaped"] = "plain"

    def part(self) -> dict[str, object]:
        from PIL import Image  # slow

        generator = np.random.RandomState(self.seed)
        stripes = np.tile(generator.permutation(16).astype(np.uint8).repeat(16), 32)
        size = (32, 256) if self.variant == "reshaped" else (256, 32)
        image = Image.frombytes("P", size, stripes.tobytes())
        palettes = generator.bytes(48), generator.bytes(48)
        image.putpalette(palettes[self.variant == "recoloured"])
        image.save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}


class BaseRequest(StrictModel):
    """What any request of an audit has, in a form that is independent of the server."""

    label: str = Field("", max_length=80)  # identifies it within a case
    to: Literal["url", "against"] = "url"
    # Requests with the same name share a prefix cache that starts empty. None: a cold cache.
    cache: str | None = Field(None, max_length=80)

    def replace(self, **changes: object) -> Self:
        """Returns a validated copy with some fields changed."""
        return self.model_validate(dict(self) | changes)

    def salt(self, trial_salt: str) -> str:
        """Returns the `cache_salt` that gives the request its cache within a trial."""
        return secrets.token_hex(16) if self.cache is None else trial_salt + self.cache


class VectorRequest(BaseRequest):
    """A request for the embedding vectors of some texts."""

    texts: tuple[Text, ...] = Field(min_length=1, max_length=16)
    encoding: Literal["float", "base64"] = "float"


class AuditRequest(BaseRequest):
    """A request to generate text."""

    messages: tuple[Message, ...] | None = Field(None, min_length=1, max_length=16)
    prompt: Text | None = None
    embeddings: Embeddings | None = None
    picture: Picture | None = None  # before the text of the first message

    max_tokens: int = Field(32, ge=1, le=MAX_TOKENS)
    temperature: float = Field(0.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    seed: int | None = Field(None, ge=0, lt=2**31)
    n: int | None = Field(None, ge=1, le=8)
    stop: Text | None = None
    stream: bool = False
    echo: bool = False

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if [self.messages, self.prompt, self.embeddings].count(None) != 2:
            raise ValueError("it needs one of messages, prompt and embeddings")
        if self.picture and not self.messages:
            raise ValueError("a picture needs messages")
        return self

    @classmethod
    def chat(cls, *turns: str) -> Self:
        """Builds a chat request from turns that alternate, starting with the user's."""
        roles = ("user", "assistant")
        messages = [{"role": roles[i % 2], "content": text} for i, text in enumerate(turns)]
        return cls.model_validate({"messages": messages})

    def chat_messages(self) -> list[dict[str, object]]:
        first, *rest = (message.model_dump() for message in self.messages or ())
        if self.picture:
            first["content"] = [self.picture.part(), {"type": "text", "text": first["content"]}]
        return [first, *rest]

    @property
    def plain_prompt(self) -> str:
        """The prompt as plain text, for a model without a chat template."""
        if self.messages is None:
            return self.prompt or ""
        return "".join(f"{m.role.title()}: {m.content}\n" for m in self.messages) + "Assistant:"
