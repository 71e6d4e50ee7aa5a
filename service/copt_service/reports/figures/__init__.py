"""The figures of a report. Each function returns a Matplotlib figure, and none touches pyplot's global state."""
