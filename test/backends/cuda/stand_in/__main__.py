import os
import sys

from test.backends.cuda.stand_in import environment

os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | environment())
