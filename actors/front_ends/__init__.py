"""Stateless HTTP processes on any node, and the controller's side of them."""
