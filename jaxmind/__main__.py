"""`python -m jaxmind` is the `jaxmind` command."""

from jaxmind.cli import main

main()
