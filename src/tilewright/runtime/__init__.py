"""From a program and its arguments to a launch: argument checks, building, the disk cache and generated launchers."""
