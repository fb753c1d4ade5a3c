"""The engine: its step, its scheduler, the loop that runs it, and how it is put together."""
