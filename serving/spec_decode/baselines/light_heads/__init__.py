"""Trained heads that keep no KV cache: Medusa, Hydra, the MLP speculator, ReDrafter and DFlash."""
