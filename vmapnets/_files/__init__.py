"""The file format, described in docs/saving.md."""
