import sys

from lorakit.api.cli import main

sys.exit(main())
