"""The `interact` command, and the command-line options that it shares with the scripts."""

lazy from interact.cli.command import main

__all__ = ["main"]
