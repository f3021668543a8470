"""The entry point of `python -m plateful`."""

from plateful.cli import main

main(prog_name="plateful")
