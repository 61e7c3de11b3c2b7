"""Times minitensor beside other frameworks. Run `python -m bench --help`."""
