"""Choosing each token's experts, keeping their load even, and watching it."""
