"""Spreads a draft model over the ranks: EasySpec's layer groups, and split MLPs."""
