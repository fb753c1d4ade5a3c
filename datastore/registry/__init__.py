"""Drafter versions and training curves, in MLflow."""
