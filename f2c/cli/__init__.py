"""The command line. Commands import what they need as they run, so that `--help` and `info` start at once."""

import io
import os
import signal
import sys
import warnings

import typer

from f2c.allocator import reuse_freed_memory
from f2c.cli import audit, data, models, runs, search, testing
from f2c.cli.faults import explain

app = typer.Typer(
    help="Train identity embeddings at a million identities and beyond.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (runs.demo, data.synth, data.pack, data.info, runs.doctor, runs.plan, runs.train, runs.compare):
    app.command()(command)
app.command("eval")(testing.evaluate)
for command in (audit.audit, search.embed, models.export, search.index, search.search):  # type: ignore[assignment]
    app.command()(command)


def _terminate(number: int, _: object) -> None:
    """Leave by an exception, so that half-written folders are removed."""
    signal.signal(number, signal.SIG_IGN)
    sys.exit(128 + number)


def main() -> None:
    """A command owns its process, so the settings of a whole process are made here and nowhere else."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    warnings.filterwarnings("ignore", module="PIL")  # an image is either used or rejected, by f2c's own limits
    reuse_freed_memory()
    before = signal.signal(signal.SIGTERM, _terminate)
    try:
        app(prog_name="f2c")
    except Exception as error:
        if (message := explain(error)) is None or os.environ.get("F2C_TRACEBACK"):
            raise
        sys.exit(f"Error: {message}")
    finally:
        signal.signal(signal.SIGTERM, before)
