"""The command-line parser."""

import argparse
from typing import Any, NoReturn

from datapipe.core.formatting import escape_control_characters

_DEFAULT_HELP = "default: %(default)s"
_EXAMPLES = {
    "info": ["datasets/mnist", "photos --size 64 --json"],
    "profile": ["datasets/mnist --epochs 3 --augment crop", "photos --size 256 --plot epochs.png"],
    "show": ["datasets/mnist --augment affine -o sheet.png"],
    "pack": [
        "photos photos.arrow --split train --size 128x96",
        "imagenet packed/ --max-size 512 --quality 90",
    ],
    "download": ["cifar-10 data/cifar"],
    "cache": ["list", "clear"],
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = escape_control_characters(message)
        self.exit(2, f"datapipe: error: {message} (see `{self.prog} --help`)\n")


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"datapipe {version('fused-datapipe')}")
        parser.exit()


def _format_examples(lines: list[str]) -> dict[str, Any]:
    epilog = "examples:" + "".join(f"\n  datapipe {line}" for line in lines)
    return {"epilog": epilog, "formatter_class": argparse.RawDescriptionHelpFormatter}


def _parse_count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _parse_shape(text: str) -> int | list[int]:
    lengths = list(map(_parse_count, text.lower().replace(",", "x").split("x")))
    return lengths if len(lengths) > 1 else lengths[0]


def _parse_column(text: str) -> str | int:
    return int(text) if text.removeprefix("-").isdecimal() else _parse_optional(text)


def _parse_optional(text: str) -> str | bool:
    return False if text.lower() == "none" else text


def build_parser() -> argparse.ArgumentParser:
    first_examples = [f"{name} {lines[0]}" for name, lines in _EXAMPLES.items()]
    description = "Inspect, profile and pack data sets."
    parser = _Parser("datapipe", description=description, **_format_examples(first_examples))
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, summary: str, option_groups: str) -> argparse.ArgumentParser:
        examples = _format_examples([f"{name} {line}" for line in _EXAMPLES[name]])
        subparser = commands.add_parser(name, help=summary, description=summary, **examples)
        add = subparser.add_argument
        if "source" in option_groups:
            _add_source_options(subparser)
        if "augment" in option_groups:
            recipes = "none", "crop", "resized-crop", "affine"
            add("--augment", choices=recipes, default="none", help="a standard recipe")
            add("--seed", type=int, help="default: random")
        if "force" in option_groups:
            add("--force", action="store_true", help="overwrite existing files")
        if "json" in option_groups:
            add("--json", action="store_true", help="print JSON")
        return subparser

    add_command("info", "describe a data set and report anomalies", "source json")
    profile = add_command("profile", "time shuffled epochs", "source augment force json")
    profile.add_argument("--epochs", type=_parse_count, default=5, help=_DEFAULT_HELP)
    profile.add_argument("--batch-size", type=_parse_count, default=128, help=_DEFAULT_HELP)
    profile.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    profile.add_argument("--plot", metavar="FILE", help="save a plot of the epochs")
    profile.add_argument("--trace", metavar="FILE", help="save a trace for Perfetto")
    show = add_command("show", "save a contact sheet of samples", "source augment force")
    show.add_argument("-o", "--output", metavar="FILE", default="sheet.png", help=_DEFAULT_HELP)
    show.add_argument("--count", type=_parse_count, default=32, help=_DEFAULT_HELP)
    pack = add_command("pack", "save a data set as a packed Arrow file", "source force")
    pack.add_argument("output", metavar="OUT", help="a file, or a directory for several splits")
    pack.add_argument("--max-size", type=_parse_count, help="the longest side that images keep")
    pack.add_argument("--quality", type=_parse_count, help="1 to 100: store tiled JPEG, with loss")
    download = add_command("download", "download a standard data set", "")
    download.add_argument(
        "name", metavar="NAME", help="mnist, fashion-mnist, kmnist, cifar-10 or cifar-100"
    )
    download.add_argument("output_directory", metavar="DIR")
    download.add_argument(
        "--mirror", action="append", metavar="URL", help="replaces the default mirrors"
    )
    cache = add_command("cache", "list or clear the cached data sets and kernels", "json")
    cache.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    return parser


def _add_source_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a file or directory")
    add = parser.add_argument_group("source options").add_argument
    add("--split", help="train, validation, test or any other split's name")
    add("--format", help="images, idx, cifar, huggingface, parquet, arrow, csv or numpy")
    add("--name", help="the data set to read, if a directory holds several")
    add("--fields", type=lambda text: text.split(","), metavar="A,B", help="the fields of a batch")
    add("--size", type=_parse_shape, metavar="HxW", help="fit the images to this size")
    add("--resize-mode", choices=["crop", "pad", "stretch"], help="how to fit; default: crop")
    add("--decode", choices=["auto", "once", "per_batch"], help="when to decode image files")
    add("--channels", type=int, choices=[1, 3], help="decode images as grayscale or RGB")
    add("--background", type=int, metavar="0..255", help="transparency fill; default: 255")
    add("--on-error", choices=["raise", "skip"], help="how to handle invalid images")
    add("--image-shape", type=_parse_shape, metavar="HxWxC", help="the shape of flattened images")
    add("--image-column", type=_parse_column, metavar="COLUMN", help="a name or an index")
    add("--label-column", type=_parse_column, metavar="COLUMN", help="a name, an index or none")
    add("--annotations", type=_parse_optional, metavar="FILE", help="the label table, or none")
    add("--no-masks", dest="masks", action="store_const", const=False, help="ignore mask files")
    add("--input-layout", choices=["NHWC", "NCHW"], help="the layout of stored arrays")
    add("--header", action=argparse.BooleanOptionalAction, help="whether CSV files have a header")
