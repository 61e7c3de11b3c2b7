"""Times minitensor beside other frameworks. Run `python -m bench --help`."""

import sys
from pathlib import Path

# The examples import each other as scripts do.
sys.path.append(str(Path(__file__).parent.parent / "examples"))
