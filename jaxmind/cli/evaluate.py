"""The `eval` subcommand."""
