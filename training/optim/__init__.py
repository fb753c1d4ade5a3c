"""Gradient steps with DeepSpeed, on one worker or several."""
