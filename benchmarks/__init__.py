"""The benchmark suite. `table.py` lists what is timed."""
