"""The command line: ``torchbay list``, ``show``, ``check``, ``run`` and ``demo``."""

import argparse
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Sequence

from torchbay.accelerators import registry
from torchbay.cli import check, run
from torchbay.cli.modules import import_modules
from torchbay.cli.params import with_params
from torchbay.errors import TorchbayError


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            if options.command != "run":  # A script's warnings keep their lines.
                warnings.showwarning = _show_warning
            import_modules(options.modules)
            if options.command == "check":
                options.backend = with_params(options.name, options.params, registry)
            # Each command loads only what it needs, so that --help is quick.
            status: int = importlib.import_module(f"torchbay.cli.{options.command}").run(options)
        sys.stdout.flush()
    except TorchbayError as error:
        print(f"torchbay: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--json", action="store_true", help="print the result as JSON")
    shared.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="first import a module that registers backends; may be repeated",
    )
    params = argparse.ArgumentParser(add_help=False)
    params.add_argument(
        "--param",
        dest="params",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="set one of the backend's init params; may be repeated",
    )
    parser = argparse.ArgumentParser(prog="torchbay", description="Backends for PyTorch hardware.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    listing = commands.add_parser(
        "list", parents=[shared], help="list the backends, and whether each is available"
    )
    listing.set_defaults(command="listing")

    show = commands.add_parser("show", parents=[shared, params], help="describe one backend")
    show.add_argument("name", metavar="NAME", help="the backend's name")
    show.set_defaults(command="show")

    checking = commands.add_parser(
        "check", parents=[shared, params], help="test a backend against the CPU"
    )
    check.add_arguments(checking)
    checking.set_defaults(command="check")

    running = commands.add_parser("run", parents=[shared, params], help="run a script on a backend")
    run.add_arguments(running)
    running.set_defaults(command="run")

    demo = commands.add_parser("demo", parents=[shared, params], help="train a digit classifier")
    demo.add_argument(
        "--accelerator",
        default="sota",
        metavar="NAME",
        help="the backend (default: sota, an example that runs on the CPU)",
    )
    demo.add_argument(
        "--devices",
        default="1",
        metavar="D",
        help="a count such as 2, indices such as 0,1, or auto (default: 1)",
    )
    demo.set_defaults(command="demo")
    return parser


def _show_warning(message: Warning | str, *where: object, **more: object) -> None:
    print(f"torchbay: warning: {message}", file=sys.stderr)
