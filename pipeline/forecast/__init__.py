"""`draftloop forecast`: what speculation would gain on a log, without serving it."""
