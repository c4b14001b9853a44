"""Turns the operators that a program calls into what the real device would allocate."""
