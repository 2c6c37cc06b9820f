import sys

from gpureg.cli.main import main

sys.exit(main())
