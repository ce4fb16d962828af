"""The `serve` subcommand."""
