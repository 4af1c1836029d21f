"""Times Tilewright beside TileLang, Triton and the vendor's libraries. Run `python -m benchmarks --help`."""
