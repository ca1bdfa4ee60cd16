"""`spectre convert`."""

import argparse
import logging

from launch.arguments import engine_options
from spectre_jax.tools.preflight.hardware import isolate_from_hardware


def run(args: argparse.Namespace) -> None:
    options = engine_options(args)
    isolate_from_hardware()  # A server may be using this machine's accelerators, and we need none.
    from convert.conversion import convert

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs a traceback for each error that it also raises.
    result = convert(args.source, args.destination, options, overwrite=args.overwrite, compare=args.verify)
    if result.comparison:
        print(result.comparison)
    print(f"Wrote {args.destination}: {result.tensors} tensors, {result.nbytes / 1e9:.3g} GB.")
