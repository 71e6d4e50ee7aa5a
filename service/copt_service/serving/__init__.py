"""The servers behind `copt serve` and `copt ui`, each a child process that is stopped with all its descendants."""
