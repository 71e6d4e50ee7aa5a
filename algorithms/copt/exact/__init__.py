"""The provable algorithms on finite MDPs, in NumPy. Arrays are float64 and end in [H, S, A]: step, state, action."""
