"""The command line, and one workflow for each command."""
