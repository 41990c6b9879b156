"""The `datapipe` command."""

import os
import pkgutil
import sys
from collections.abc import Sequence

from datapipe.cli.parser import build_parser
from datapipe.core.errors import escape_message

# Subcommands with a module of their own. The others are in `commands`.
_HANDLERS = {"cache": "cache:run_cache", "info": "info:run_info"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments` and return the exit status."""
    options = build_parser().parse_args(arguments)
    handler = _HANDLERS.get(options.command, f"commands:run_{options.command}")
    try:
        # The handler is imported late, so that --help loads neither NumPy nor LLVM.
        output = pkgutil.resolve_name(f"datapipe.cli.{handler}")(options)
        encoding = sys.stdout.encoding or "utf-8"
        print(output.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # Redirect stdout, or the flush at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, TypeError, RuntimeError, MemoryError, OSError) as error:
        message = escape_message(str(error) or type(error).__name__)
        print(f"datapipe: error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
