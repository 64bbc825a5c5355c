"""headlab's commands. Each one parses, calls and prints."""

import atexit
import gc
from pathlib import Path
from typing import Any

import click

import headlab
from backbone.data.options import DataOptions
from backbone.options import ExtractOptions, RunOptions, TrainOptions
from cache.errors import HeadlabError
from cache.flags import Decorator, takes
from cache.importing.options import ImportOptions
from cache.memory import keep_freed_memory
from headlab.metatraining.options import LifelongOptions, MetaTrainOptions
from headlab.sweeps.options import SweepOptions
from headlab.workflows.options import ExportOptions, FitOptions, PredictOptions


class Commands(click.Group):
    """What a user can cause ends in one message, and not in a traceback."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise
        except (HeadlabError, OSError, MemoryError) as error:
            raise click.ClickException(str(error) or "Out of memory.") from error


def local_path(context: click.Context, _: click.Parameter, text: str) -> Path:
    if "://" in text:
        raise HeadlabError(f"--out takes a local path, and not {text}. Copy the result afterwards.")
    return Path(text).expanduser()  # a shell leaves the ~ of --out=~/results as it is


def out(what: str, **settings: Any) -> Decorator:
    settings.setdefault("required", "default" not in settings)
    return click.option("--out", metavar="PATH", help=what, callback=local_path, **settings)


@click.group(
    cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(headlab.__version__)
def main() -> None:
    """Few-shot image classification: embed the images once, then compare heads in seconds."""
    keep_freed_memory()
    # Searching the big libraries' objects for cycles costs up to a second, at import and at exit.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


@main.command()
@out("The folder to work in.", default="demo", show_default=True)
def demo(out: Path) -> None:
    """Run the whole pipeline on images made on the spot."""
    from headlab.workflows.demo import demo

    click.echo(demo(out))


@main.command()
@click.argument("data")
@click.option(
    "--backbone", required=True, help="An architecture to train, a checkpoint or timm:NAME."
)
@out("The store to write.")
@takes("extraction", ExtractOptions)
@takes("run", RunOptions)
@takes("source", DataOptions)
@takes("training", TrainOptions)
def extract(data: str, backbone: str, out: Path, **options: Any) -> None:
    """Embed the images of DATA into a store."""
    from headlab.workflows.stage_one import extract

    extract(data, backbone, out, **options)


@main.command()
@click.argument("data")
@click.option(
    "--backbone",
    required=True,
    help="An architecture, or a checkpoint or timm:NAME to train further.",
)
@out("The folder for the network.")
@takes("training", TrainOptions)
@takes("run", RunOptions)
@takes("source", DataOptions)
def train(data: str, backbone: str, out: Path, **options: Any) -> None:
    """Train a network on the base classes of DATA."""
    from headlab.workflows.stage_one import train

    train(data, backbone, out, **options)


@main.command()
@click.argument("files", nargs=-1, required=True, metavar="[SPLIT=]FILE...")
@out("The store to write.")
@takes("options", ImportOptions)
def import_features(files: tuple[str, ...], out: Path, options: ImportOptions) -> None:
    """Make a store of features from elsewhere."""
    from cache.importing.importer import import_features

    import_features(files, out, options)


@main.command()
@click.argument("stores", nargs=-1, required=True)
@out("The store to write.")
@click.option("--overwrite", is_flag=True, help="Replace a different store at --out.")
def join(stores: tuple[str, ...], out: Path, overwrite: bool) -> None:
    """Join several backbones' features of the same images."""
    from cache.joining import join_stores

    join_stores(stores, out, overwrite)


@main.command()
@click.argument("store")
@click.option("--verify", is_flag=True, help="Read all of it, and check every checksum.")
def info(store: str, verify: bool) -> None:
    """Say what a store holds and where it came from."""
    from cache.store import Store
    from cache.summary import summarise

    opened = Store(store)
    click.echo(summarise(opened))
    if verify:
        opened.verify()
        click.echo("Every checksum matches.")


def show_preset(context: click.Context, _: click.Parameter, name: str | None) -> None:
    if name is not None:
        from headlab.sweeps.config import preset_text

        click.echo(preset_text(name), nl=False)
        context.exit()


def list_heads(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        from headlab.contract.registry import describe_heads

        click.echo(describe_heads())
        context.exit()


@main.command()
@click.argument("stores", nargs=-1, required=True)
@out("The folder for the results.")
@click.option(
    "--head",
    "heads",
    multiple=True,
    metavar="SPEC",
    help="A head or grid; repeat for more.  [default: Table 1's]",
)
@click.option("--preset", help="A table or figure of the papers, by name.")
@click.option("--config", type=click.Path(path_type=Path), help="A TOML file of heads and options.")
@click.option(
    "--list",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=list_heads,
    help="List the heads and their options.",
)
@click.option(
    "--show-preset",
    metavar="NAME",
    is_eager=True,
    expose_value=False,
    callback=show_preset,
    help="Print a preset as TOML, to copy and edit.",
)
@takes("options", SweepOptions, as_typed=True)
def sweep_heads(
    stores: tuple[str, ...], out: Path, options: dict[str, Any], **choices: Any
) -> None:
    """Score heads on the same episodes, meta-training those that learn."""
    from headlab.contract.registry import built_in_head
    from headlab.sweeps.sweep import sweep_heads

    for word in stores:
        if not Path(word).exists() and (word.isdecimal() or built_in_head(word)):
            raise HeadlabError(
                f"There is no store at {word}. Write a list with commas, as in --shots 1,5, and "
                "give each head its own --head."
            )
    sweep_heads(stores, out, show=click.echo, **choices, **options)


@main.command()
@click.argument("store")
@click.option(
    "--head", required=True, metavar="SPEC", help="The head to train, such as hypernet:steps=2000."
)
@out("The folder for the trained head.")
@takes("options", MetaTrainOptions)
def meta_train(store: str, head: str, out: Path, options: MetaTrainOptions) -> None:
    """Meta-train a head on a store's base classes, and save it."""
    from headlab.metatraining.command import meta_train

    click.echo(meta_train(store, head, out, options))


@main.command()
@click.argument("source", metavar="STORE_OR_DATA")
@out("The folder for the results.")
@takes("options", LifelongOptions)
@takes("reading", DataOptions)
def lifelong(source: str, out: Path, options: LifelongOptions, reading: DataOptions) -> None:
    """Add classes over time with Shot-Free, and score old and new."""
    from headlab.workflows.lifelong import lifelong

    click.echo(lifelong(source, out, options, reading))


@main.command()
@click.argument("data")
@out("The folder for the model.")
@takes("options", FitOptions)
def fit(data: str, out: Path, options: FitOptions) -> None:
    """Make a classifier from class folders or a CSV of photos."""
    from headlab.workflows.fit import fit

    click.echo(fit(data, out, options))


@main.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.argument("images", nargs=-1, required=True)
@out("The CSV file to write.")
@takes("options", PredictOptions)
def predict(model: Path, images: tuple[str, ...], out: Path, options: PredictOptions) -> None:
    """Name the class of each image, given as files or folders."""
    from headlab.workflows.predict import predict

    click.echo(predict(model, images, out, options))


@main.command()
@click.argument("model", type=click.Path(path_type=Path))
@out("The ONNX file to write.")
@takes("options", ExportOptions)
def export(model: Path, out: Path, options: ExportOptions) -> None:
    """Write a model's backbone and head as one ONNX file."""
    from headlab.workflows.export import export

    click.echo(export(model, out, options))


if __name__ == "__main__":
    main()
