"""``dask drmaa``. Every ``dask`` command imports this module, so it imports little itself."""

import sys

import click

from .config.registration import register_defaults

register_defaults()


@click.command(context_settings={"ignore_unknown_options": True}, add_help_option=False)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def drmaa(arguments: tuple[str, ...]) -> None:
    """Run Dask on HPC batch systems."""
    from .cli import main

    sys.exit(main(list(arguments)))
