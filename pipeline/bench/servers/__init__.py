"""`draftloop bench`: servers timed side by side over HTTP."""
