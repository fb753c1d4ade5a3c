"""The steps that put a server together. pipeline/commands/serve.py takes them in order."""
