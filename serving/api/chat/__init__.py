"""Chat templates and tool calls, as the model has them, whichever protocol the client speaks."""
