"""The table of commands."""

from typing import Annotated

import typer

from wmrt import __version__
from wmrt.cli.bench import bench
from wmrt.cli.collect import collect
from wmrt.cli.command import Commands
from wmrt.cli.compare import compare
from wmrt.cli.demo import demo
from wmrt.cli.doctor import doctor
from wmrt.cli.evaluate import evaluate
from wmrt.cli.export import export
from wmrt.cli.fit import fit
from wmrt.cli.inspect import inspect
from wmrt.cli.plan import plan
from wmrt.cli.serve import serve
from wmrt.cli.train import train
from wmrt.cli.tune import tune

app = Commands(
    name="wmrt",
    description="Train JEPA world models, export them, plan with them and evaluate the plans.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={
        "help_option_names": ["--help", "-h"],
        "token_normalize_func": str.lower,
        "max_content_width": 110,
    },
)


def _version(asked: bool) -> None:
    if asked:
        print(f"wmrt {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, description="Show the version.")
    ] = False,
) -> None:
    pass


app.command()(demo)
app.command()(fit)
app.command()(collect)
app.add_typer(train)
app.command()(export)
app.command()(plan)
app.command()(serve)
app.add_typer(evaluate)
app.command()(compare)
app.command()(tune)
app.command()(bench)
app.command()(doctor)
app.command()(inspect)
