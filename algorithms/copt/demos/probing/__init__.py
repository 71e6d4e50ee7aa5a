"""Compares demonstrations with a simulator that can only be reset and stepped.

`probe` gathers the simulator's own steps. `ranges` compares values, `columns` searches for the layout under which the
file obeys the simulator's `relations`, and `actions` compares the recorded actions with those of an `inverse` model.
`comparison` runs them in turn, and `verdict` puts the outcome into words.
"""
