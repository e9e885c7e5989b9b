"""python -m tests.doubles ARGUMENTS runs Python on the doubles, and so does all that it starts."""

import os
import sys

from tests.doubles import ENVIRONMENT, build

build()
os.execve(sys.executable, [sys.executable, *sys.argv[1:]], {**os.environ, **ENVIRONMENT})
