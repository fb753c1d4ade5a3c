"""The HTTP server. Each protocol has a folder, and shares the modules beside it with the others."""
