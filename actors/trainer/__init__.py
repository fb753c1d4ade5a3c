"""The trainer's processes, and the supervisor that restarts them."""
