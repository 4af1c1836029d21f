"""Classes that write the loads, MMAs and stores of a block, for programs that arrange their own registers."""
