"""`draftloop bench methods=…`: presets ranked on in-process engines."""
