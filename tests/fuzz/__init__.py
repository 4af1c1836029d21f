"""Random whole programs, each compared as written with its lowered forms. See `python -m tests.fuzz --help`."""
