"""Choosing the fastest way to run a graph inside a budget. Nothing here reads a weight or runs a kernel."""
