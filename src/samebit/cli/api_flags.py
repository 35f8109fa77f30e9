"""The flags that `serve` and `run-batch` share."""

from typing import Annotated

import typer

ServedModelName = Annotated[
    list[str] | None, typer.Option(help="One or more names for the model. Default: MODEL.")
]
LoraModules = Annotated[
    list[str] | None, typer.Option(help="One or more adapters to serve, as name=path.")
]
EnableAutoToolChoice = Annotated[
    bool,
    typer.Option("--enable-auto-tool-choice", help="Let the model decide whether to call a tool."),
]
ToolCallParser = Annotated[
    str | None, typer.Option(help="How the model writes calls: hermes, llama3_json or mistral.")
]
