"""The training loop, written once for `copt.local` and `copt.rllib`, which differ only in where work runs."""
