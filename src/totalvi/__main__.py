"""`python -m totalvi`."""

import sys

from totalvi.cli import main

sys.exit(main())
