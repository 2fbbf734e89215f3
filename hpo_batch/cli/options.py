"""The options that several commands share."""

from typing import Annotated

from typer import Argument, Option

from hpo_batch.cli.output import Format

StoreUrl = Annotated[
    str | None,
    Option(
        "--store",
        metavar="URL",
        help="A URL or a path. Else $HPO_BATCH_STORE, else SQLite in your cache folder.",
    ),
]
OutputFormat = Annotated[Format, Option("--format", "-f", case_sensitive=False, help="How to print.")]
Model = Annotated[str, Argument(metavar="MODEL", help="A name, or the start of a signature.")]
Card = Annotated[
    str | None,
    Option("--gpu", "--card", "--device", help='Words of a card\'s name, such as "A100"; or "cpu".'),
]
Study = Annotated[str | None, Option(help="Only this study.")]
Host = Annotated[str | None, Option("--host", "--node", help="Only what this node wrote.")]
User = Annotated[str | None, Option(help="Only what this user wrote.")]
Version = Annotated[str | None, Option(help="Only what this release of hpo-batch wrote.")]
Since = Annotated[str | None, Option(metavar="WHEN", help='From a date, a time, or an age such as "7d".')]
Until = Annotated[str | None, Option(metavar="WHEN", help="Up to and including a date, a time or an age.")]
Params = Annotated[
    list[str] | None, Option("--param", "-p", metavar="NAME=VALUE", help="A trial's parameter. Repeatable.")
]
