"""The `batch` subcommand."""
