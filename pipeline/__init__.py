"""The command line, and the workflow behind each command."""
