"""The `samebit` command."""
