"""The arithmetic. Each kernel is written once for NumPy and torch arrays; `compiled` replaces the hottest."""
