"""The operations that models are made of: one interface, several back ends."""
