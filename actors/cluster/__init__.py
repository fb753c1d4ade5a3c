"""Starting or joining Ray, and placing actors on it."""
