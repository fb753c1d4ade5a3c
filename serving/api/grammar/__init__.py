"""Writes what a reply must obey as a grammar, in llguidance's Lark."""
