"""`python -m glulam`, the same as the `glulam` command."""

import sys

from glulam.cli import main

sys.exit(main())
