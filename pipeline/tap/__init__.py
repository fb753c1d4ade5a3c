"""The processes of `serve upstream=URL`."""
