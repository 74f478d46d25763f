import sys

from embscale.cli import main

sys.exit(main())
