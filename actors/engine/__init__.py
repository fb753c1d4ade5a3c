"""The engine's process, and the client that sends it requests and restarts it."""
