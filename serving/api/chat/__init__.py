"""Chat templates, reasoning and tool calls as the model writes them, for any protocol."""
