"""The back ends. `registry.py` lists them, and `runtime/backend.py` says what one has to do."""
